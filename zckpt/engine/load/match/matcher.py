"""Walk a state beside a saved tree, and plan the load without changing anything.

A load ends as torch's own `load_state_dict` of the saved state would, or says why not. These are the rules, in the
order of the table in docs/state.md:

| The state has | The checkpoint must have | Rule |
|---|---|---|
| A top-level entry | That entry | `containers.match_top_level` |
| A tensor | The same shape and dtype | `Matcher._match_tensor` |
| A module or an optimizer | What its holder asks for | `MatchingHolder.match`, in `zckpt.torch.state` |
| Any other stateful object | Anything, but its sharded tensors must match | `Matcher.match_object` |
| A dict with tensors or objects | All of its entries, and no other tensors | `containers.match_dict` |
| A list with tensors or objects | The same length | `containers.match_sequence` |
| A per-rank value | One for this rank | `per_rank.match_per_rank` |
| A dataclass, Enum or config | The same class and fields | `classes.rules` |
| A plain value, or a container of them | Anything | `Matcher._replace` |
| An object of an unknown type | Anything but tensors | `Matcher._replace` |

Each rule notes the tensors to fill in `targets` and the differences in `findings`, and returns a `Finish`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zckpt.engine.chunks.source import Source
from zckpt.engine.load.match import containers, per_rank
from zckpt.engine.load.match.classes import rules
from zckpt.engine.load.match.classes.changes import Changes
from zckpt.engine.load.match.classes.nodes import has_labels, label_of
from zckpt.engine.load.match.classes.supply import Supply
from zckpt.engine.load.match.doubts import Doubts
from zckpt.engine.load.match.findings import Findings, some
from zckpt.engine.load.match.finish import Finish, Unchanged, filling, giving, original
from zckpt.engine.load.match.fresh import Fresh
from zckpt.engine.load.match.kinds import is_irreplaceable, loads_in_place, unknown_type_in
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.load.match.saved import ABSENT, SavedTree, has_tensors, saved_kind
from zckpt.engine.load.match.targets import Targets, has_shape
from zckpt.engine.load.placing import tree_for_state
from zckpt.engine.load.selection import Selection
from zckpt.engine.load.trials import Refusals, StateBackup, Trial, Witness
from zckpt.engine.saved.state import SavedState, why_unreadable
from zckpt.engine.state.adapter import Adapter, registered_contents
from zckpt.engine.state.holders import Holder
from zckpt.engine.state.tensors import Tensor
from zckpt.engine.state.wrappers import PerRank, RngState
from zckpt.format.classes import kind_of
from zckpt.format.registry import registration_of
from zckpt.format.subclass_nodes import has_subclass, header_of
from zckpt.format.values import Node, elements, empty_mapping, entries, tag_of


@dataclass(frozen=True)
class Match:
    """One rank's plan for a load."""

    source: SavedState
    findings: Findings
    #: The names that this rank's state has.
    claimed: set[str]
    targets: Targets
    fresh: Fresh
    doubts: Doubts
    trials: list[Trial]
    refusals: Refusals
    #: None if the state is too large to back up.
    plan_backup: Callable[[], StateBackup | None]
    #: Completes the load, once the targets are filled.
    finish: Finish


def match_state(state: dict[Any, Any], source: SavedState, adapter: Adapter, selection: Selection, rank: int) -> Match:
    """Plan the load of a state on one rank."""
    adapter.scan(state, ())
    findings = Findings()
    root, findings.warnings = tree_for_state(source.manifest.state, state, adapter, selection)
    return Matcher(SavedTree(source, root, rank, adapter.world_size), adapter, selection, findings).plan(state)


class Matcher(Matching):
    """Picks the rule for each value. `Matching` describes the methods that the rules call back."""

    def __init__(self, saved: SavedTree, adapter: Adapter, selection: Selection, findings: Findings) -> None:
        self.saved, self.adapter, self.selection, self.findings = saved, adapter, selection, findings
        self.fresh = Fresh(saved, adapter)
        self.targets = Targets(saved, adapter, selection, findings, self.fresh)
        self.changes = Changes()
        self.claimed = set()
        self._trials: list[Trial] = []
        self._refusals = Refusals(findings.refused)
        self._holders: list[Holder] = []
        self._witnesses: list[Witness] = []
        self._doubts = Doubts(adapter)
        self._unsaved_tensors: dict[str, Tensor] = {}
        self._generators: list[Finish] = []

    def plan(self, state: dict[Any, Any]) -> Match:
        """Match the whole state."""
        finish_state = containers.match_top_level(self, state, self.saved.root)
        # Formats without ties keep one name of a tied tensor, which fills it under the others too.
        is_filled = self.targets.shared_memory.is_filled
        self.findings.missing += [name for name, tensor in self._unsaved_tensors.items() if not is_filled(tensor)]
        if self.findings.missing or not state:
            self._explain_unreferenced_tensors()
        self.findings.unified = self.saved.unified
        self.findings.used_patterns = sorted(self.selection.include.used)

        def finish() -> None:
            finish_state()
            for generators in self._generators:  # last, since `load_state_dict` methods may draw from them
                self.adapter.set_rng_state(generators())

        def plan_backup() -> StateBackup | None:
            tensors = [target.tensor for target in self.targets.in_place]
            objects = [state, *self.changes.entries, *(one for holder in self._holders for one in holder.objects())]
            backup = StateBackup.plan(self.adapter, tensors, objects, self._witnesses)
            if backup is not None:
                backup.undos = self.changes.undos
            return backup

        return Match(
            source=self.saved.source,
            findings=self.findings,
            claimed=self.claimed,
            targets=self.targets,
            fresh=self.fresh,
            doubts=self._doubts,
            trials=self._trials,
            refusals=self._refusals,
            plan_backup=plan_backup,
            finish=finish,
        )

    def match(self, target: Any, node: Node, place: Place) -> Finish:
        self.claimed.add(place.name)
        if place.name in self.selection.exclude:
            return self.skip(target, place.name)
        reason = why_unreadable(node)
        if reason is not None:
            if not self.selection.takes(place.name):
                return self.skip(target, place.name)
            return self.mismatch(target, place.name, f"cannot be loaded. {reason}")
        if isinstance(target, RngState):
            return self._match_rng(target, node, place)
        if isinstance(target, PerRank):
            value = per_rank.match_per_rank(self, target.value, node, place, target.on_reshard)
            return filling(target, functools.partial(setattr, target, "value"), value)
        if tag_of(node) == "per_rank":
            return per_rank.match_per_rank(self, target, node, place, "refuse")
        is_tensor = self.adapter.is_tensor(target)
        if not is_tensor and node is not ABSENT:
            # Before asking `include`, which may name something inside.
            finish = self._match_members(target, node, place)
            if finish is not None:
                return finish
        if not self.selection.takes(place.name):
            return self.skip(target, place.name)
        if node is ABSENT:
            return self._leave_unsaved(target, place)
        if is_tensor and tag_of(node) == "tensor":
            return self._match_tensor(target, node, place)
        return self._replace(target, node, place)

    def _match_members(self, target: Any, node: Node, place: Place) -> Finish | None:
        """None unless the target is loaded member by member."""
        holder = self.adapter.holder(target)
        if holder is not None:
            inside = place._replace(in_object=True, supply=Supply.of_object(holder.owner))
            return self._match_holder(target, holder, node, inside)
        finish = rules.match_own_class(self, target, node, place)
        if finish is not None:
            return finish
        if tag_of(node) == "object":
            return self._match_registered(target, node, place)
        saved_entries, saved_items = entries(node), elements(node)
        if saved_entries is not None and isinstance(target, dict):
            return containers.match_dict(self, target, node, place)
        if saved_entries and self.selection.is_partial:
            return self._match_selected_entries(target, node, place)
        is_same_length = type(target) in (list, tuple) and saved_items is not None and len(saved_items) == len(target)
        if is_same_length and loads_in_place(self.adapter, target):
            return containers.match_sequence(self, target, saved_items or [], place)
        return None

    def _match_tensor(self, target: Any, node: Node, place: Place) -> Finish:
        """Fill it in place. Where the saved structure decides and that cannot be done, a new one replaces it."""
        tensor = self.targets.describe(target, place.name)
        pad = place.name in self.selection.pad and id(target) not in self.targets.resizable
        if place.rule is Rule.SAVED_DECIDES and not tensor.is_distributed:
            info = self.saved.info(node)
            assert info is not None
            is_taken = self.targets.shared_memory.is_filled_from_another(tensor, self.saved.name_to_read(node))
            if is_taken or not has_shape(tensor, info, pad=pad) or not tensor.is_writable:
                return giving(self.fresh.allocate(node, like=tensor.value))
        if self.targets.fill(tensor, node, place.name, pad=pad):
            return giving(original(target))
        return Unchanged(target)

    def _match_holder(self, target: Any, holder: Holder, node: Node, place: Place) -> Finish:
        self._holders.append(holder)
        if isinstance(holder, MatchingHolder):
            restore = holder.match(self, node, place)
        else:
            restore = self.match_object(holder, holder.contents(), node, place.under(Rule.SAVED_DECIDES))
        return filling(target, lambda _: None, restore)

    def match_object(self, holder: Holder, contents: Any, node: Node, place: Place) -> Finish:
        if isinstance(contents, dict) and entries(node) is None and self.selection.takes(place.name):
            difference = "the state has an object whose state is a dict, the checkpoint has not"
            return self.mismatch(None, place.name, difference)
        self.adapter.scan(contents, place.keys)
        self._witnesses.append(Witness(place.name, holder, contents))
        loaded = self.match(contents, node, place)
        if place.rule is Rule.SAVED_DECIDES:
            self._doubts.note(self, holder, contents, node, place)
        return filling(None, holder.restore, loaded)

    def _match_registered(self, target: Any, node: Node, place: Place) -> Finish | None:
        """An object of a registered type is built anew, around the tensors and modules that the old one has."""
        registration, contents = registration_of(target), registered_contents(target)
        if registration is None or registration.name != node["type"] or not loads_in_place(self.adapter, contents):
            return None
        finish = self.match(contents, node["value"], place._replace(rule=Rule.SAVED_DECIDES, in_object=True))
        if isinstance(finish, Unchanged):
            return Unchanged(target)
        return lambda: registration.decode(finish())

    def _match_selected_entries(self, target: Any, node: Node, place: Place) -> Finish | None:
        """In a partial load, a placeholder such as None becomes a dict of just the entries that were asked for."""
        is_unknown = unknown_type_in(self.adapter, target) is not None and has_tensors(node)
        if is_unknown or loads_in_place(self.adapter, target):
            return None
        selected = containers.match_dict(self, empty_mapping(node), node, place)
        return Unchanged(target) if isinstance(selected, Unchanged) else selected

    def _match_rng(self, target: RngState, node: Node, place: Place) -> Finish:
        generators = per_rank.match_generators(self, node, place)
        if not isinstance(generators, Unchanged):
            self._generators.append(generators)
        return Unchanged(target)

    def _explain_unreferenced_tensors(self) -> None:
        """A load follows the saved tree, so it cannot find a tensor that only the manifest's table has."""
        source = self.saved.source
        if not isinstance(source, Source):
            return  # `derive` leaves tensors out of the tree on purpose
        names = source.manifest.unreferenced_tensors()
        if names:
            advice = (
                f"The checkpoint lists the tensors {some(names)}, but its saved state does not refer to them, so no "
                "load finds them. Read them by name with zckpt.open, or have their writer give each a `tensor` node."
            )
            self.findings.hints.append(advice)  # if the load fails
            self.findings.warnings.append(advice)  # if it does not

    def _leave_unsaved(self, target: Any, place: Place) -> Finish:
        if self.adapter.is_tensor(target):
            self._unsaved_tensors[place.name] = self.targets.describe(target, place.name)
            return Unchanged(target)
        holder = self.adapter.holder(target)
        if holder is None or not holder.is_stateless():
            self.findings.missing.append(place.name)
        return Unchanged(target)

    def _replace(self, target: Any, node: Node, place: Place) -> Finish:
        """The saved value takes the target's place, unless something in the target was waiting to be filled."""
        if self.adapter.is_tensor(target) and header_of(node) is not None:
            remedy = "quantize it as it was when it was saved, or exclude it"
            difference = f"the state has a plain tensor, the checkpoint {saved_kind(node)}; {remedy}"
            return self.mismatch(target, place.name, difference)
        must_stay = loads_in_place if place.rule is Rule.STATE_DECIDES else is_irreplaceable
        if must_stay(self.adapter, target):
            difference = f"the state has {_kind(target)}, the checkpoint {_saved_kind(node)}"
            return self.mismatch(target, place.name, difference)
        unknown = unknown_type_in(self.adapter, target)
        is_labelled = has_labels(node)
        if unknown is not None and has_tensors(node) and not (is_labelled and kind_of(unknown)):
            what = f"a {unknown.__module__}.{unknown.__qualname__}, which zckpt cannot fill"
            if not place.in_object:
                remedy = (
                    "pass its memory as an array, a tensor or a zckpt.Shard, or None to get a new tensor; "
                    "or say where its pieces lie with zckpt.register_shard"
                )
                return self.mismatch(target, place.name, f"tensors were saved, and the state has {what}; {remedy}")
            self.findings.warnings.append(f"{place.name!r} holds {what}. Its object gets new, whole tensors instead.")
        if is_labelled:
            return rules.replace_labelled(self, target, node, place)
        rules.warn_of_lost_class(self, target, node, place)
        finish = self._new_plain_value(node, place)
        return Unchanged(target) if isinstance(finish, Unchanged) else finish

    def new_value(self, node: Node, place: Place) -> Finish:
        if has_labels(node):
            return rules.replace_labelled(self, None, node, place)
        return self._new_plain_value(node, place)

    def _new_plain_value(self, node: Node, place: Place) -> Finish:
        if has_subclass(node):  # only the state can supply its class
            lack = "has a tensor subclass in the checkpoint, and the state has none there to fill"
            if place.in_object:
                return self.mismatch(None, place.name, f"it {lack}; pass the module or optimizer itself, or exclude it")
            self.findings.warnings.append(f"{place.name!r} {lack}. It gets a dict of the inner tensors instead.")

        def plan_reference(inner: Node) -> Finish:
            if tag_of(inner) == "tensor":
                return giving(self.fresh.allocate(inner))
            value = per_rank.match_per_rank(self, None, inner, Place().child(inner["name"]), "refuse")
            return lambda: PerRank(value())

        return self.fresh.value(node, place.name, plan_reference)

    def as_trial(self, trial: Trial, finish: Finish) -> Finish:
        self._trials.append(trial)
        return lambda: self._refusals.attempt(trial.name, finish)

    def skip(self, target: Any, name: str) -> Finish:
        self.findings.skipped.append(name)
        return Unchanged(target)

    def mismatch(self, target: Any, name: str, difference: str) -> Finish:
        self.findings.mismatched[name] = difference
        return Unchanged(target)

    def surplus(self, place: Place) -> None:
        if not self.selection.takes(place.name):
            self.findings.unasked.append(place.name)
        elif place.in_per_rank:
            self.findings.unexpected.append(place.name)
        else:
            self.findings.unclaimed.append(place.name)  # it may be another pipeline stage's


def _saved_kind(node: Node) -> str:
    label = label_of(node)
    return saved_kind(node) if label is None else f"a {label.class_name}"


def _kind(value: Any) -> str:
    size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return f"a {type(original(value)).__name__}{size}"
