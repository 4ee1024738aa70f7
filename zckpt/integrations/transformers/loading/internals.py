"""The steps of `from_pretrained` that a sharded load repeats. transformers documents none of them.

All that `load_pretrained` needs of transformers' private side is touched here. Each function that runs a model's code
takes a skeleton (`skeleton.py`), never the user's model.
"""

import copy
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from zckpt.errors import UnsupportedValueError
from zckpt.integrations.transformers.loading.recipes import Recipe
from zckpt.integrations.transformers.lookup import member, module_of

_FLAG = "_is_hf_initialized"


class Converted(NamedTuple):
    """The tensors of a file, under the names and in the layout of the model."""

    recipes: dict[str, Recipe]
    #: The keys of the file for which the model has no place, by the name that it would give them.
    unused: set[str]
    #: The rules of transformers that applied.
    rules: list[Any]


def convert(skeleton: Any, saved: Mapping[str, Recipe], names: Collection[str], *, with_rules: bool) -> Converted:
    """Rename, split, stack and transpose as `from_pretrained` does, for a model with entries of these `names`.

    Without rules, only the prefix of the base model is added or removed.
    """
    loading = module_of("core_model_loading")
    rules = member(module_of("conversion_mapping"), "get_model_conversion_mapping")(skeleton) if with_rules else []
    renamings = [rule for rule in rules if isinstance(rule, member(loading, "WeightRenaming"))]
    converters = [rule for rule in rules if isinstance(rule, member(loading, "WeightConverter"))]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    rename = member(loading, "rename_source_key")
    known = dict.fromkeys(names, True)

    recipes: dict[str, Recipe] = {}
    unused = set()
    pending: dict[str, Any] = {}
    for key in sorted(saved, key=member(loading, "dot_natural_key")):  # so that expert 10 follows expert 9
        name, pattern = rename(key, renamings, converters, skeleton.base_model_prefix, known)
        if key in known and (name not in known or not with_rules):
            name, pattern = key, None
        if name not in known:
            unused.add(name)
        elif pattern is None:
            recipes.setdefault(name, saved[key])
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, saved[key])
    for name, converter in pending.items():
        recipes |= _run(converter, name, skeleton)
    unused |= recipes.keys() - known.keys()
    used = {name: recipe for name, recipe in recipes.items() if name in known}
    return Converted(used, unused, [rule for rule in rules if rule.was_used()])


def _run(converter: Any, name: str, skeleton: Any) -> dict[str, Recipe]:
    try:
        results = converter.convert(name, model=skeleton, config=skeleton.config)
    except Exception as error:  # whatever an operation raises on meeting a recipe
        steps = " and ".join(type(operation).__name__ for operation in converter.operations)
        raise UnsupportedValueError(
            f"transformers makes {name!r} of the saved tensors by {steps}, which zckpt cannot follow ({error}). It "
            "follows slices, concatenations, stacks and transpositions. Load the model with from_pretrained, store "
            "it with zckpt.save(path, {'model': model}), and pass that path here."
        ) from error
    return {key: result[0] if isinstance(result, list) else result for key, result in results.items()}


def remember_rules(model: Any, rules: list[Any]) -> None:
    """`save_pretrained` reverses the rules that applied, so that the files get the names they had."""
    model._weight_conversions = rules


def worth_a_warning(skeleton: Any, missing: Iterable[str], unused: Iterable[str]) -> tuple[set[str], set[str]]:
    """The missing and the unused names, without those that the model declares obsolete or optional."""
    keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    member(skeleton, "_adjust_missing_and_unexpected_keys")(keys)
    return keys.missing_keys, keys.unexpected_keys


def declared_ties(skeleton: Any) -> dict[str, str]:
    """The names that the configuration ties, each with the name that it is tied to."""
    return dict(member(skeleton, "get_expanded_tied_weights_keys")(all_submodels=True))


def initialize(skeleton: Any, names: Collection[str]) -> None:
    """Run the model's own initialization for just the tensors of these names."""
    tensors = [*skeleton.named_parameters(remove_duplicate=False), *skeleton.named_buffers(remove_duplicate=False)]
    for name, tensor in tensors:
        setattr(tensor, _FLAG, name not in names)
    for module in skeleton.modules():
        setattr(module, _FLAG, True)
    for name in names:  # a module may be initialized by any that it lies in
        path = name.split(".")
        for depth in range(len(path)):
            setattr(skeleton.get_submodule(".".join(path[:depth])), _FLAG, False)
    member(skeleton, "initialize_weights")()


def extra_weight_files(config: Any) -> tuple[str, ...]:
    """Files of weights that a few models read besides the usual ones."""
    return tuple(getattr(type(config), "extra_files", ()))
