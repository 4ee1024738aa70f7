"""The average of several checkpoints: the last of them, with its weights replaced by their means.

The first row that fits a tensor decides what happens to it.

| Tensor | In the result |
|---|---|
| Named by `from_last`, or inside an optimizer's state or a per-rank value | The last source's |
| Inside a tensor subclass that has codes, such as a quantized weight's scales | Must be identical in all |
| A float of 16 bits or more, or complex | The mean |
| An integer or bool with at most one axis, such as a counter or a generator's state | The last source's |
| Any other: float8, float4, and integer or bool matrices, which are mostly codes or masks | Must be identical in all |

Codes mean something only together with their scales, so neither their mean nor one source's codes would be right.
"""

import dataclasses
import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zckpt.convert.state.contents import Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.convert.state.means import SUM_TYPES, MeanBuffer
from zckpt.engine.load.selection import Patterns
from zckpt.errors import StateMismatchError, UsageError
from zckpt.format.dtypes import numpy_dtype
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import Node, elements, entries, references, tag_of
from zckpt.plan.boxes import whole

_MOST_MISMATCHES = 10
# The last part of a name, and what formats without tensor subclasses call the tensors that give codes their meaning.
_LEAF = re.compile(r"[^./]*$")
_SCALE = re.compile(r"scale|absmax|zero|SCB")


class Term(NamedTuple):
    """One of the checkpoints to average."""

    url: str
    inventory: Inventory


class _Rule(enum.Enum):
    MEAN = enum.auto()
    IDENTICAL = enum.auto()


@dataclass
class Average:
    """What becomes of each tensor. The lists hold their names."""

    averaged: list[str] = field(default_factory=list)
    identical: list[str] = field(default_factory=list)
    from_last: list[str] = field(default_factory=list)
    #: Also for the rank copies that are averaged.
    means: dict[str, Stored] = field(default_factory=dict)
    #: The tensors that lose their rank copies, because the sources disagree on which ranks differed.
    without_copies: list[str] = field(default_factory=list)
    #: Grows while the means are read.
    with_nan: set[str] = field(default_factory=set)

    def applied_to(self, last: Inventory) -> Inventory:
        """The last source with the means in place of its own tensors."""
        rank_copies = dict(last.rank_copies)
        tensors = {name: self.means.get(name, tensor) for name, tensor in last.tensors.items()}
        for name in rank_copies.keys() & self.without_copies:
            for held in rank_copies.pop(name).held[1:]:
                del tensors[held.tensor]
        return dataclasses.replace(last, tensors=tensors, rank_copies=rank_copies)


def plan_average(terms: Sequence[Term], from_last: Patterns) -> Average:
    """Check that the sources fit together, and describe the means. Only what must be identical is compared now."""
    rules = _common_rules(terms, from_last)
    last = terms[-1].inventory
    _require_whole_weights(last, rules, from_last)
    average = Average()
    means_by_terms: dict[tuple[Stored, ...], Stored] = {}  # names that are tied in all sources stay tied
    for name, rule in rules.items():
        names = _with_rank_copies(name, terms)
        if names is None:
            average.without_copies.append(name)
        for one in names or [name]:
            tensors = tuple(term.inventory.tensors[one] for term in terms)
            if rule is _Rule.IDENTICAL:
                _require_identical(name, tensors, terms)
                continue
            if tensors not in means_by_terms:
                means_by_terms[tensors] = _mean_of(one, tensors, average.with_nan)
            average.means[one] = means_by_terms[tensors]

    copies = {held.tensor for entry in last.rank_copies.values() for held in entry.held[1:]}
    average.averaged = [name for name, rule in rules.items() if rule is _Rule.MEAN]
    average.identical = [name for name, rule in rules.items() if rule is _Rule.IDENTICAL]
    average.from_last = [name for name in last.tensors if name not in rules and name not in copies]
    if average.without_copies:
        log.warning(
            "These differed by rank, but not on the same ranks in every source. All ranks get the lowest rank's: %s.",
            some(average.without_copies),
        )
    return average


def _common_rules(terms: Sequence[Term], from_last: Patterns) -> dict[str, _Rule]:
    """The rule for each tensor that is not simply the last source's. Raises unless all sources have just these."""
    all_rules = []
    for term in terms:
        taken = {name for name in term.inventory.tensors if name in from_last}
        found = _rules_in(term.inventory.tree, term.inventory)
        all_rules.append({name: rule for name, rule in found if name not in taken})
    unused = [pattern for pattern in from_last.texts if pattern not in from_last.used]
    if unused:
        raise UsageError(f"--from-last {some(unused)} matches no tensor. `zckpt info --all` lists the names.")

    last, rules = terms[-1], all_rules[-1]
    for term, own_rules in zip(terms, all_rules, strict=True):
        mismatches = []
        for name in rules | own_rules:
            own_type, last_type = _type_of(term, name), _type_of(last, name)
            if own_type != last_type:
                mismatches.append(f"{name}: {own_type} vs {last_type}")
            elif own_rules.get(name) is not rules.get(name):
                mismatches.append(f"{name}: a weight in only one of the two")
        if mismatches:
            listed = "\n  ".join(mismatches[:_MOST_MISMATCHES])
            raise StateMismatchError(
                f"{term.url} does not fit {last.url}, in {len(mismatches):,} of the tensors to average:\n  {listed}\n"
                "Choose what they have in common (--subtree), take these from the last source (--from-last), "
                "or make them alike with `zckpt convert`."
            )
    if _Rule.MEAN not in rules.values():
        raise UsageError(f"{last.url} has no floating-point weights to average. Check --subtree and --from-last.")
    return rules


def _require_whole_weights(last: Inventory, rules: dict[str, _Rule], from_last: Patterns) -> None:
    """Refuse to take one name of a tied weight from the last source, or codes without their scales."""
    averaged = [name for name, rule in rules.items() if rule is _Rule.MEAN]
    averaged_by_tensor = {last.tensors[name]: name for name in averaged}
    scale_by_module = {_module_of(name): name for name in averaged if _is_scale(name)}
    for name, tensor in last.tensors.items():
        if name not in from_last:
            continue
        if tensor in averaged_by_tensor:
            other, relation = averaged_by_tensor[tensor], "is tied to it"
        elif _module_of(name) in scale_by_module and _may_be_codes(tensor):
            other, relation = scale_by_module[_module_of(name)], "seems to be its scale"
        else:
            continue
        raise UsageError(
            f"--from-last takes {name!r}, but {other!r}, which {relation}, would be averaged. Take both, or neither."
        )


def _module_of(name: str) -> str:
    """With its separator: `model/fc.` of `model/fc.weight`."""
    return _LEAF.sub("", name)


def _is_scale(name: str) -> bool:
    return _SCALE.search(name.removeprefix(_module_of(name))) is not None


def _may_be_codes(tensor: Stored) -> bool:
    return tensor.dtype not in (*SUM_TYPES, "bool", "int64")


def _type_of(term: Term, name: str) -> str:
    tensor = term.inventory.tensors.get(name)
    return "absent" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"


def _rules_in(node: Node, inventory: Inventory) -> Iterator[tuple[str, _Rule]]:
    """Apply the table at the top of this file. The tensors that come from the last source are left out."""
    tag = tag_of(node)
    if tag == "tensor":
        tensor = inventory.tensors[node["name"]]
        if tensor.dtype in SUM_TYPES:
            yield node["name"], _Rule.MEAN
        elif numpy_dtype(tensor.dtype).kind not in "biu" or len(tensor.shape) > 1:
            yield node["name"], _Rule.IDENTICAL
    elif tag == "object":
        yield from _rules_in(node["value"], inventory)
    elif _is_quantized(node, inventory):
        yield from ((name, _Rule.IDENTICAL) for name in _tensor_names(node))
    elif not _is_optimizer(node):
        for child in elements(node) or (entries(node) or {}).values():
            yield from _rules_in(child, inventory)


def _tensor_names(node: Node) -> list[str]:
    return [one["name"] for one in references(node) if tag_of(one) == "tensor"]


def _is_quantized(node: Node, inventory: Inventory) -> bool:
    if header_of(node) is None:
        return False
    return any(inventory.tensors[name].dtype not in SUM_TYPES for name in _tensor_names(node))


def _is_optimizer(node: Node) -> bool:
    """By the keys of torch's `state_dict`, since other formats do not record the class. DCP may have flattened them."""
    first_parts = {key.partition(".")[0] for key in entries(node) or {} if isinstance(key, str)}
    return {"state", "param_groups"} <= first_parts


def _with_rank_copies(name: str, terms: Sequence[Term]) -> list[str] | None:
    """A tensor's name and those of its rank copies. None unless all sources have the same copies."""
    *others, last = (_ranks_and_types(term, name) for term in terms)
    if any(other != last for other in others):
        return None
    copies = terms[-1].inventory.rank_copies.get(name)
    return [name] if copies is None else [held.tensor for held in copies.held]


def _ranks_and_types(term: Term, name: str) -> object:
    copies = term.inventory.rank_copies.get(name)
    if copies is None:
        return None
    return copies, [_type_of(term, held.tensor) for held in copies.held]


def _check(tensor: Stored) -> None:
    """What a format can tell of damage before a tensor is read in parts."""
    if tensor.require_backing:
        tensor.require_backing()
    if tensor.check:
        tensor.check([whole(tensor.shape)])


def _require_identical(name: str, tensors: Sequence[Stored], terms: Sequence[Term]) -> None:
    for tensor, term in zip(tensors[:-1], terms, strict=False):
        _check(tensor)
        if not tensor.equals(tensors[-1]):
            weight = _weight_of(name, term.inventory)
            raise StateMismatchError(
                f"{name!r} ({_type_of(term, name)}) differs between {term.url} and {terms[-1].url}, and has no "
                "meaningful mean: it may be part of a quantized weight, or a mask. Average checkpoints that are not "
                f"quantized, or pass --from-last {weight!r} if the last source's is right for the averaged weights."
            )


def _weight_of(name: str, inventory: Inventory) -> str:
    """The name of the tensor subclass that holds a tensor; its own if there is none."""
    node = inventory.tree
    keys = inventory.keys[name]
    for depth, key in enumerate(keys):
        if header_of(node) is not None:
            return "/".join(keys[:depth])
        node = (entries(node) or {}).get(key)
    return name


def _mean_of(name: str, tensors: Sequence[Stored], with_nan: set[str]) -> Stored:
    for tensor in tensors[:-1]:  # the last source's are checked when it is taken apart for writing
        _check(tensor)
    return dataclasses.replace(tensors[-1], buffer=MeanBuffer(name, tensors, with_nan))
