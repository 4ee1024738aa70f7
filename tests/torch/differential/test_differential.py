import collections
from dataclasses import replace

import pytest

from tests.torch.differential.draws import ALL_LAYERS, Draw, can_train, draw_from
from tests.torch.differential.job import Recipe
from tests.torch.differential.judge import AS_DCP, EQUAL, WRONG, try_draw
from tests.torch.differential.optimizers import OPTIMIZERS, SCHEDULERS
from tests.torch.differential.routes import ROUTES

pytest.importorskip("lightning")

SEEDS = range(30)


def written(change=None, loading=None, **saving):
    """A draw whose loading side is fresh, and differs from the saving side in these fields."""
    recipe = Recipe(**{"steps": 2} | saving)
    return Draw(None, change, recipe, replace(recipe, seed=1, steps=0, **loading or {}))


#: Kinds that are too rare for a few seeds to draw, and that have gone wrong.
HARD_DRAWS = {
    "memory order": written(layers=("channels last", "transposed"), optimizer="AdamW", kernel="fused"),
    "a migration swaps": written("layer", {"layers": ("version 2 swaps",)}),
    "versions under a wrapper": written(layers=("version 2 halves",), wrapper="checkpoint"),
    "hooks reshape": written(layers=("fake quantize", "chunks", "swaps on save"), optimizer="Adam"),
    "observers before their first batch": written(layers=("observed",), steps=0),
    "untied into a view": written("shared memory", {"layers": ("tied by transpose",)}),
    "a hidden rename": written("layer", {"layers": ("renamed pair",)}, wrapper="lenient", weights_only=True),
    "swapped groups": written("groups", {"grouping": "two rates, swapped"}, grouping="two rates", scheduler="nested"),
    "another optimizer": written("optimizer", {"optimizer": "Adamax"}, optimizer="Adam"),
    "a migration inside a user's object": written("layer", {"layers": ("version 2 swaps",)}, wrapper="lenient"),
    "overrides under torch.compile": written("wrapper", {"wrapper": "compile"}, model="negating"),
    "a refusal after a part was loaded": written("groups", {"grouping": "two alike"}, average="shadow"),
    "a disabled scaler": written("setting", {"scaler": "enabled"}, scaler="disabled"),
}


def wrong_results(draw, verdicts):
    return [f"{draw}\n  {route}: {one.reason}" for route, one in verdicts.items() if one.outcome == WRONG]


def test_every_route_ends_as_torch_does_or_refuses():
    wrong, equal = [], collections.Counter()
    for draw in map(draw_from, SEEDS):
        verdicts = try_draw(draw)
        wrong += wrong_results(draw, verdicts)
        equal.update(route for route, one in verdicts.items() if one.outcome in (EQUAL, AS_DCP))
    assert not wrong, "\n".join(wrong)
    assert min(equal[route] for route in ROUTES) > len(SEEDS) / 4


@pytest.mark.parametrize("draw", HARD_DRAWS.values(), ids=HARD_DRAWS)
def test_a_hard_draw_ends_as_torch_does_or_is_refused(draw):
    wrong = wrong_results(draw, try_draw(draw))
    assert not wrong, "\n".join(wrong)


def test_torch_can_train_every_part():
    """A part that cannot be trained is drawn again, and so would drop out of the test unnoticed."""
    recipes = [Recipe(layers=(layer,)) for layer in ALL_LAYERS]
    recipes += [Recipe(optimizer=optimizer) for optimizer in OPTIMIZERS]
    recipes += [Recipe(optimizer="Adam", scheduler=scheduler) for scheduler in SCHEDULERS]
    assert [recipe for recipe in recipes if not can_train(recipe)] == []
