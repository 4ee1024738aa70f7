"""From a seed to the recipes of two jobs: the one that saves, and the one that loads."""

import random
import warnings
from dataclasses import dataclass, replace

from tests.torch.differential.hooks import HOOKED_LAYERS
from tests.torch.differential.job import Job, Recipe
from tests.torch.differential.layers import LAYERS
from tests.torch.differential.optimizers import FUSED, GROUPINGS, OPTIMIZERS, SCHEDULERS

#: A layer on the saving side, and the one that takes its place on the loading side.
REPLACEMENTS = [
    ("pair", "renamed pair"),
    ("narrow", "wide"),
    ("linear", "linear without bias"),
    ("linear without bias", "linear"),
    ("linear", "pruned"),
    ("tied", "pair"),
    ("shared module", "pair"),
    ("aliased", "tied"),
    ("tied by transpose", "pair"),
    ("overlapping", "pair"),
    ("pair", "interleaved"),
    ("pair", "transposed"),
    ("transposed", "pair"),
    ("convolution", "channels last"),
    ("channels last", "convolution"),
    ("old weight norm", "weight norm"),
    ("pair", "version 2 swaps"),
    ("pair", "version 2 halves"),
    ("tied", "halves on load"),
    ("renamed pair", "renames on load"),
    ("concatenates", "splits on load"),
    ("chunks", "pair"),
    ("linear without bias", "adds a bias on load"),
    ("linear", "drops a bias on load"),
    ("linear", "extra dict"),
    ("extra tensor", "linear"),
]
#: These cannot hold the two different weights of a pair.
SHARING_MEMORY = ["tied", "shared module", "aliased", "tied by transpose", "overlapping"]
#: Fused optimizers take every tensor for dense, without a check.
NOT_DENSE = {"overlapping", "interleaved"}
#: After torch's load these do not go on as the saved job does, or their steps depend on the order of parameters.
NOT_REPEATABLE = {
    *("swaps on load", "swaps on save", "halves on load", "halves in place on load", "transposes on save"),
    *("casts on save", "blending", "forgiving", "aliased", "tied by transpose", "overlapping"),
}
ALL_LAYERS = [*LAYERS, *HOOKED_LAYERS]


@dataclass(frozen=True)
class Draw:
    #: None for a draw that is written out.
    seed: int | None
    #: How the two sides are built differently: a key of `CHANGES`, or None.
    change: str | None
    saving: Recipe
    loading: Recipe

    def __str__(self):
        differences = {key: value for key, value in vars(self.loading).items() if value != getattr(self.saving, key)}
        return f"seed {self.seed}, change {self.change!r}\n  saving:  {self.saving}\n  loading: {differences}"


def draw_from(seed):
    """Many combinations are ones that torch cannot train, such as Muon on complex numbers. Those are drawn again."""
    rng = random.Random(seed)
    change = rng.choices(list(CHANCES), list(CHANCES.values()))[0]
    while True:
        saving = loading = _recipe(rng)
        if change:
            saving, loading = CHANGES[change](rng, saving)
        loading = replace(loading, seed=saving.seed + 1, steps=rng.choice([0, 0, 1, 2]))
        if can_train(saving) and (change is None or can_train(loading)):
            return Draw(seed, change, saving, loading)


def can_train(recipe):
    if recipe.kernel == "fused" and NOT_DENSE.intersection(recipe.layers):
        return False
    if recipe.kernel == "fused" and recipe.optimizer.startswith("SGD") and recipe.dtype.endswith("16"):
        return False  # torch leaves that momentum uninitialized on the CPU, so no two runs are alike
    try:
        with warnings.catch_warnings(action="ignore"):
            job = Job(replace(recipe, steps=2))
    except Exception:
        return False
    return all(param.isfinite().all() for param in job.model.parameters())  # NaN would hide every difference


def _recipe(rng):
    def sometimes(chance, choices, otherwise=None):
        return rng.choice(choices) if rng.random() < chance else otherwise

    kernel = sometimes(0.4, ["foreach", "fused", "fused"])
    # One hook changes how the whole model is loaded, so many models must have none.
    layers = rng.choices(rng.choice([list(LAYERS), ALL_LAYERS]), k=rng.randint(1, 3))
    if kernel == "fused" and rng.random() < 0.5:  # only these steps depend on the order of a moment in memory
        layers[0] = rng.choice(["channels last", "channels last 3d", "transposed"])
    return Recipe(
        seed=rng.randrange(10**6),
        steps=rng.choice([0, 1, 2, 2]),
        layers=tuple(layers),
        model=sometimes(0.1, ["negating", "counting"], "plain"),
        dtype=sometimes(0.3, ["float64", "bfloat16", "bfloat16", "float16"], "float32"),
        wrapper=sometimes(0.3, ["compile", "checkpoint", "lenient"]),
        optimizer=rng.choice(FUSED if kernel == "fused" else list(OPTIMIZERS)),
        kernel=kernel,
        grouping=sometimes(0.5, list(GROUPINGS), "one"),
        tensor_rates=rng.random() < 0.2,
        named_parameters=rng.random() < 0.15,
        scheduler=sometimes(0.6, list(SCHEDULERS)),
        scaler=sometimes(0.25, ["enabled", "enabled", "disabled"]),
        average=sometimes(0.25, ["module", "shadow"]),
        weights_only=rng.random() < 0.1,
    )


# Each change takes a recipe, and gives those of the two sides.


def _replace_layer(rng, recipe, old, new):
    """Often without an optimizer, whose own mismatch would otherwise stop the load."""
    recipe = replace(recipe, weights_only=rng.random() < 0.5, wrapper=rng.choice([recipe.wrapper, "lenient", None]))
    if recipe.average == "shadow":  # it takes any tensors, and then fails in the next step
        recipe = replace(recipe, average=None)
    others = recipe.layers[1:]
    return replace(recipe, layers=(old, *others)), replace(recipe, layers=(new, *others))


def _repeatable(recipe):
    """A recipe whose loaded job can be compared with the unbroken run."""
    layers = tuple("pair" if layer in NOT_REPEATABLE else layer for layer in recipe.layers)
    return replace(recipe, layers=layers, dtype="float32", weights_only=False)


def other_layer(rng, recipe):
    return _replace_layer(rng, recipe, *rng.choice(REPLACEMENTS))


def shared_memory(rng, recipe):
    return _replace_layer(rng, recipe, "pair", rng.choice(SHARING_MEMORY))


def other_groups(rng, recipe):
    family = rng.choice(
        [
            ["one", "one, reversed", "two alike", "two alike, swapped"],
            ["two rates", "two rates, swapped", "two rates, one split"],
        ]
    )
    if rng.random() < 0.3:
        recipe = replace(recipe, scheduler=rng.choice(["sequential", "nested", "wrapped", "lambda over object"]))
    if recipe.wrapper == "lenient":  # it hides the model, and with it the names of the parameters
        recipe = replace(recipe, named_parameters=True)
    return [replace(_repeatable(recipe), grouping=grouping) for grouping in rng.sample(family, 2)]


def other_wrapper(rng, recipe):
    return [replace(_repeatable(recipe), wrapper=one) for one in rng.sample([None, "compile", "checkpoint"], 2)]


def other_optimizer(rng, recipe):
    recipe = replace(recipe, kernel=None, weights_only=False)
    return recipe, replace(recipe, optimizer=rng.choice(list(OPTIMIZERS)))


def other_setting(rng, recipe):
    settings = {
        "dtype": ["float32", "float64", "bfloat16"],
        "kernel": [None, "foreach", "fused"],
        "tensor_rates": [False, True],
        "named_parameters": [False, True],
        "scaler": ["enabled", "disabled"],
    }
    name = rng.choice(list(settings))
    return [replace(recipe, **{name: value}) for value in rng.sample(settings[name], 2)]


CHANGES = {
    "layer": other_layer,
    "shared memory": shared_memory,
    "groups": other_groups,
    "wrapper": other_wrapper,
    "optimizer": other_optimizer,
    "setting": other_setting,
}
CHANCES = {None: 45, "layer": 22, "shared memory": 5, "groups": 11, "wrapper": 5, "optimizer": 6, "setting": 6}
