"""A small training job, built from a recipe."""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel
from torch.utils._pytree import tree_leaves

from tests.torch.differential.hooks import HOOKED_LAYERS, MODELS, Counting, Remembering
from tests.torch.differential.layers import LAYERS, WIDTH
from tests.torch.differential.optimizers import GROUPINGS, OPTIMIZERS, SCHEDULERS
from tests.torch.exact import frozen


@dataclass(frozen=True)
class Recipe:
    #: Decides the initial values, and the batches of the first steps.
    seed: int = 0
    #: How many steps the job takes before it saves or loads.
    steps: int = 0
    layers: tuple[str, ...] = ("pair",)
    model: str = "plain"
    dtype: str = "float32"
    #: "compile", "checkpoint" (of activations), or "lenient" for an object that loads with `strict=False`.
    wrapper: str | None = None
    optimizer: str = "SGD"
    #: "foreach" or "fused".
    kernel: str | None = None
    grouping: str = "one"
    tensor_rates: bool = False
    named_parameters: bool = False
    scheduler: str | None = None
    #: "enabled" or "disabled".
    scaler: str | None = None
    #: A moving average of the weights: "module" or "shadow".
    average: str | None = None
    #: Whether the optimizer and its scheduler are left out of the checkpoint.
    weights_only: bool = False

    def __repr__(self):
        shown = [f"{key}={value!r}" for key, value in vars(self).items() if value != getattr(Recipe, key)]
        return f"Recipe({', '.join(shown)})"


class Lenient:
    """A user's object around a model, which hides the entries that do not match."""

    def __init__(self, model):
        self.model = model
        self.hid_a_mismatch = self.has_raised = False

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, entries):
        both_sides = self.state_dict() | entries
        try:
            missing, unexpected = self.model.load_state_dict(entries, strict=False)
        except Exception:
            self.has_raised = True
            raise
        hidden = tree_leaves([both_sides.get(key) for key in missing + unexpected])
        self.hid_a_mismatch = any(isinstance(one, torch.Tensor) for one in hidden)


class Shadow:
    """A moving average that is no module. It has no tensors before its first update, and keeps those it is given."""

    def __init__(self):
        self.averages = []

    def update_parameters(self, model):
        params = [param.detach() for param in model.parameters()]
        self.averages = [(old + new) / 2 for old, new in zip(self.averages or params, params, strict=True)]

    def state_dict(self):
        return {"averages": self.averages}

    def load_state_dict(self, contents):
        self.averages = contents["averages"]


class Job:
    def __init__(self, recipe):
        self.recipe = recipe
        torch.default_generator.manual_seed(recipe.seed)
        self.model = _build_model(recipe)
        self.names = {param: _bare(name) for name, param in self.model.named_parameters()}
        self.lenient = Lenient(self.model) if recipe.wrapper == "lenient" else None
        self.optimizer = _build_optimizer(recipe, self.names)
        self.scheduler = recipe.scheduler and SCHEDULERS[recipe.scheduler](self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled=recipe.scaler == "enabled")
        self.average = _build_average(recipe)
        for step in range(recipe.steps):
            self.step(seed=recipe.seed + step)

    def objects(self):
        """What is saved and loaded with torch's own methods."""
        objects = {"model": self.lenient or self.model, "average": self.average}
        if self.recipe.scaler:
            objects["scaler"] = self.scaler
        if not self.recipe.weights_only:
            objects |= {"optim": self.optimizer, "sched": self.scheduler}
        return {key: value for key, value in objects.items() if value is not None}

    def state(self):
        """What zckpt is given. Only zckpt sees through torch.compile; with torch, users pass the model inside."""
        if self.recipe.wrapper == "compile":
            return self.objects() | {"model": torch.compile(self.model, backend="eager")}
        return self.objects()

    def state_dicts(self):
        return {key: value.state_dict() for key, value in self.objects().items()}

    def load_state_dicts(self, saved):
        for key, value in self.objects().items():
            value.load_state_dict(saved[key])

    def step(self, seed):
        def backward():
            torch.default_generator.manual_seed(seed)
            self.model.zero_grad()
            batch = torch.randn(3, WIDTH).to(getattr(torch, self.recipe.dtype))
            loss = (self.model(batch) - batch).float().square().mean()
            self.scaler.scale(loss).backward()
            return loss

        _check_fused_shapes(self.optimizer)
        if isinstance(self.optimizer, torch.optim.LBFGS) and not self.scaler.is_enabled():
            loss = self.optimizer.step(backward)
        else:
            loss = backward()
            if isinstance(self.optimizer, torch.optim.SparseAdam):
                _make_gradients_sparse(self.model)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.scheduler:
            self.scheduler.step(*([loss.item()] if self.recipe.scheduler == "plateau" else []))
        if self.average is not None:
            self.average.update_parameters(self.model)

    def snapshot(self):
        """Every bit of the job's state, by name. It is read past `state_dict`, whose hooks could hide a difference."""
        found = dict(_module_entries("model", self.model))
        if isinstance(self.average, nn.Module):
            found.update(_module_entries("average", self.average))
        else:
            found["average"] = self.average
        found |= {"sched": self.scheduler, "scaler": self.scaler}
        found = {name: frozen(value) for name, value in found.items()}
        for group in self.optimizer.param_groups:
            options = frozen({key: value for key, value in group.items() if key not in ("params", "param_names")})
            for param in group["params"]:
                found[f"options of {self.names[param]}"] = options
                found[f"state of {self.names[param]}"] = frozen(self.optimizer.state.get(param, {}))
        return found


def _bare(name):
    return name.replace("._checkpoint_wrapped_module", "")


def _module_entries(key, root):
    for prefix, module in root.named_modules(prefix=key, remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            yield f"{_bare(prefix)}.{name}", "larger than its memory" if _is_broken(tensor) else tensor
        if isinstance(module, Remembering | Counting):
            yield f"{_bare(prefix)}.memory", module.memory


def _is_broken(tensor):
    """A `resize_` that fails has already changed the shape, and reading such a tensor can crash the process."""
    return tensor is not None and tensor.nbytes > tensor.untyped_storage().nbytes()


@contextlib.contextmanager
def _default_dtype(name):
    """Casting a model afterwards would part its views."""
    torch.set_default_dtype(getattr(torch, name))
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _build_model(recipe):
    with _default_dtype(recipe.dtype):
        layers = [(LAYERS | HOOKED_LAYERS)[name]() for name in recipe.layers]
    if recipe.wrapper == "checkpoint":
        # Running a layer a second time would change those that count their calls, so only the names are a wrapper's.
        layers[0] = checkpoint_wrapper(layers[0], checkpoint_fn=lambda layer, batch: layer(batch))
    return MODELS[recipe.model](*layers)


def _build_optimizer(recipe, names):
    def rate(value):
        return torch.tensor(value) if recipe.tensor_rates else value

    params = [param for param in names if param.ndim == 2 or recipe.optimizer != "Muon"]
    if recipe.named_parameters:
        params = [(names[param], param) for param in params]
    groups = [
        {"params": members, "lr": rate(value)} if value else {"params": members}
        for members, value in GROUPINGS[recipe.grouping](params)
    ]
    kernel = {recipe.kernel: True} if recipe.kernel else {}
    return OPTIMIZERS[recipe.optimizer](groups, lr=rate(0.01), **kernel)


def _build_average(recipe):
    if recipe.average != "module":
        return recipe.average and Shadow()
    average = AveragedModel(nn.Identity())
    average.module = _build_model(recipe)  # it would make a deep copy, which pruned layers do not allow
    return average


def _check_fused_shapes(optimizer):
    """torch loads another parameter's moments without complaint, and a fused step then writes out of bounds."""
    if any(group.get("fused") for group in optimizer.param_groups):
        for param, state in optimizer.state.items():
            if any(value.shape != param.shape for key, value in state.items() if key != "step"):
                raise ValueError("A moment has not the shape of its parameter.")


def _make_gradients_sparse(model):
    for param in model.parameters():
        if param.grad is not None:
            param.grad = param.grad.to_sparse()
