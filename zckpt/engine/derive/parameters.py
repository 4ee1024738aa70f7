"""Which of the saved tensors an optimizer's parameters are, and what `derive` has made of them.

An optimizer names a parameter by its key in its module, and does not say which module that is. Where several have such
keys, as a model and its EMA do, each is tried, and the function must have treated them alike. A module that has all
of the keys rules out those that have only some.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from zckpt.engine.derive.tensor import Derived
from zckpt.format.names import Keys, name_of
from zckpt.plan.boxes import Index
from zckpt.plan.views import View


class Entry(NamedTuple):
    """A tensor of the tree, before or after the function has run."""

    keys: Keys
    tensor: Derived


class CannotFollow(Exception):
    """An optimizer's state cannot follow its parameters. The message says why."""


class NewParameters(NamedTuple):
    """All names in here are those that the optimizer uses."""

    #: Each new parameter, as a view of the old ones.
    views: dict[str, View]
    old_shapes: dict[str, Index]


def new_parameters(names: list[Hashable], before: list[Entry], after: list[Entry]) -> NewParameters:
    """What has become of the parameters with these names. Raises CannotFollow if that cannot be told."""
    candidates: defaultdict[Hashable, list[Entry]] = defaultdict(list)
    for entry in before:
        for name in {str(entry.keys[-1]), _qualified(entry.keys)}:
            candidates[name].append(entry)
    unknown = [name for name in names if name not in candidates]
    if unknown:
        raise CannotFollow(f"it does not say which saved tensor its parameter {unknown[0]!r} is")
    counts = Counter(entry.keys[:-1] for name in names for entry in candidates[name])
    rivals = {entry.keys[:-1] for name in names if len(candidates[name]) > 1 for entry in candidates[name]}
    modules = [module for module in counts if module in rivals]
    modules = [module for module in modules if counts[module] == len(names)] or modules

    def assuming(module: Keys) -> NewParameters:
        chosen = {str(name): min(candidates[name], key=lambda entry: entry.keys[:-1] != module) for name in names}
        return _followed(chosen, after)

    first, *others = [assuming(module) for module in modules or [()]]
    if any(other.views != first.views for other in others):
        listed = " or ".join(repr(name_of(module)) for module in modules)
        raise CannotFollow(f"its parameters may be those of {listed}, which derive does not treat alike")
    return first


def _followed(params: dict[str, Entry], after: list[Entry]) -> NewParameters:
    name_by_origin = {entry.tensor.origin: name for name, entry in params.items()}
    is_qualified = any(name != str(entry.keys[-1]) for name, entry in params.items())
    #: A view with several names is one tied parameter. It keeps the name that the optimizer knows, if it has that.
    name_by_view: dict[View, str] = {}
    for keys, tensor in after:
        is_param = [source in name_by_origin for source in tensor.view.names]
        if not any(is_param):
            continue
        if not all(is_param):
            raise CannotFollow(f"{name_of(keys)!r} joins its parameters with tensors that it does not have")
        name = _qualified(keys) if is_qualified else str(keys[-1])
        view = tensor.view.over(name_by_origin)
        if view not in name_by_view or (name in params and name_by_view[view] not in params):
            name_by_view[view] = name
    views = {name: view for view, name in name_by_view.items()}
    if len(views) < len(name_by_view):
        raise CannotFollow("two different tensors that are made of its parameters have the same key")
    return NewParameters(views, {name: entry.tensor.shape for name, entry in params.items()})


def _qualified(keys: Keys) -> str:
    """A parameter's name in an optimizer for several modules that have the same keys."""
    return ".".join(map(str, keys))
