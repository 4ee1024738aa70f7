"""The rule for optimizers: the checkpoint must have a state that can serve this one, for the same parameters."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from zckpt.engine.load.match.findings import some
from zckpt.engine.load.match.finish import Finish, Unchanged, all_unchanged
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.load.match.saved import ABSENT, saved_kind
from zckpt.engine.load.trials import Trial
from zckpt.engine.state.holders import Accessors, Holder
from zckpt.errors import UnsupportedValueError
from zckpt.format.names import name_of
from zckpt.format.values import Node, class_of, entries, references
from zckpt.torch import internals
from zckpt.torch.state.optimizers import flat, groups, kinds, quantized, restoring
from zckpt.torch.state.optimizers.groups import GroupMatcher, SavedGroup, options_of
from zckpt.torch.state.optimizers.param_state import ParamStateMatcher, share_of
from zckpt.torch.state.optimizers.unreadable import why_partly_unreadable
from zckpt.torch.state.roles import Role, name_parameters

_UNNAMED = "To match parameters by name, pass the model in the same state, as in {'model': model, 'optim': optim}."
_STANDARD_KEYS = ("state", "param_groups")


def optimizer_holder(optimizer: Any, known: Mapping[int, list[Role]]) -> Holder:
    """The holder for any subclass of Optimizer. `known` says what the tensors of the state are, by their id."""
    while isinstance(optimizer, internals.loaded("accelerate.optimizer", "AcceleratedOptimizer")):
        optimizer = vars(optimizer)["optimizer"]
    local = optimizer
    if isinstance(optimizer, internals.loaded("torch.distributed.optim", "ZeroRedundancyOptimizer")):
        local = vars(optimizer).get("optim")
        if not isinstance(local, Optimizer):
            raise UnsupportedValueError(
                "A ZeroRedundancyOptimizer with overlap_with_ddp=True gives no access to its state. Turn that off."
            )
    contents = local.state_dict()
    if _is_standard(contents, local):
        return OptimizerHolder(optimizer, local, contents, known)
    return Accessors(lambda: contents, local.load_state_dict)  # such as a container of several optimizers


def _is_standard(contents: Any, optimizer: Optimizer) -> bool:
    """Whether a `state_dict` has the form of torch's own."""
    try:
        listed = [group["params"] for group in contents["param_groups"]]
        return (
            isinstance(contents["state"], dict)
            and [len(numbers) for numbers in listed] == [len(group["params"]) for group in optimizer.param_groups]
            and all(type(number) is int for numbers in listed for number in numbers)
        )
    except (LookupError, TypeError, AttributeError):
        return False


class _Saved(NamedTuple):
    """A saved optimizer, with its parameters under the names that they have here."""

    states: dict[Hashable, Node]
    groups: list[SavedGroup]
    #: False where the parameters were paired by their position.
    is_by_name: bool
    #: The parameters that were so paired because a load hook has them under other names.
    guessed: list[str]


class OptimizerHolder(MatchingHolder):
    """An optimizer whose `state_dict` has the form of torch's own."""

    groups_key = "param_groups"

    def __init__(self, owner: Optimizer, local: Any, contents: dict[str, Any], known: Mapping[int, list[Role]]) -> None:
        """`local` has this rank's state, and gave the contents. Under ZeRO the owner has just the groups."""
        super().__init__(owner)
        self._local, self._known = local, known
        self.class_name = kinds.class_name(local)
        numbers = [number for group in contents["param_groups"] for number in group["params"]]
        self._params = [param for group in local.param_groups for param in group["params"]]
        by_number = dict(zip(numbers, self._params, strict=True))
        self._states = {by_number[key]: value for key, value in contents["state"].items() if key in by_number}
        #: Entries of the state that belong to no parameter.
        self._general = {key: value for key, value in contents["state"].items() if key not in by_number}
        self._options = list(map(options_of, contents["param_groups"] if local is owner else owner.param_groups))
        self._extras: dict[Any, Any] = {key: value for key, value in contents.items() if key not in _STANDARD_KEYS}

    @functools.cached_property
    def _roles(self) -> dict[int, list[Role]]:
        return name_parameters(self.owner, self._known)

    @functools.cached_property
    def _roles_by_name(self) -> dict[str, Role]:
        return {role.name: role for roles in self._roles.values() for role in roles}

    @functools.cached_property
    def _names(self) -> list[list[str]]:
        """Those of each group."""
        own = self.owner.param_groups
        return [[role.name for param in group["params"] for role in self._roles[id(param)]] for group in own]

    def contents(self) -> Any:
        state = {
            role.name: share_of(role, param, quantized.as_saved(self._local, param, self._states[param]))
            for param in self._params
            if param in self._states
            for role in self._roles[id(param)]
            if not role.is_idle
        }
        listed = [options | {"params": names} for options, names in zip(self._options, self._names, strict=True)]
        return {"state": state | self._general, "param_groups": listed, **self._extras}

    def parameter_entries(self) -> dict[str, str]:
        return {role.name: name_of(role.keys) for role in self._roles_by_name.values() if role.keys is not None}

    def group_origins(self, node: Node) -> list[set[int]] | None:
        """For each group, the positions of the saved groups that its parameters were in. None if names do not tell."""
        saved = self._parse(node, may_guess=False)
        if saved is None or not saved.is_by_name:
            return None
        group_of = {name: at for at, group in enumerate(saved.groups) for name in group.names}
        return [{group_of[name] for name in names if name in group_of} for names in self._names]

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        node = flat.nested(matcher.saved, node)
        # Only then is a name that no hook has converted an error in the model, rather than a new parameter.
        is_whole_load = matcher.selection.strict and not matcher.selection.is_partial
        place, saved = place.under(Rule.SAVED_DECIDES), self._parse(node, may_guess=is_whole_load)
        if saved is None:
            difference = why_partly_unreadable(node) or f"the state has an optimizer, the checkpoint {saved_kind(node)}"
            return matcher.mismatch(None, place.name, difference)
        problem = self._why_unfit(class_of(node), saved)
        if problem and matcher.selection.takes(place.name):
            return matcher.mismatch(None, place.name, problem)
        if problem:
            return matcher.skip(None, place.name)
        options, state = self._match_groups(matcher, saved, place)
        saved_extras = {key: child for key, child in (entries(node) or {}).items() if key not in _STANDARD_KEYS}
        extras = {
            key: matcher.match(self._extras.get(key), saved_extras.get(key, ABSENT), place.child(key))
            for key in self._extras | saved_extras
        }
        if all_unchanged([*state.values(), *options, *extras.values()]):
            return Unchanged(None)
        if class_of(node) not in (None, self.class_name):
            matcher.findings.warnings.append(
                f"{place.name!r} is a {self.class_name}, and gets the state of a {class_of(node)}. That is right if "
                "they are two implementations of one algorithm. Otherwise exclude it, to start it afresh."
            )
        if saved.guessed:
            matcher.findings.warnings.append(
                f"In {place.name!r}, {some(saved.guessed)} were saved under other names, and get the state that was "
                "saved in their position, as in torch. If their order has changed, pair them with rename=."
            )

        def finish() -> None:
            self._restore(restoring.Loaded(_finished(state), [one() for one in options], _finished(extras)))

        if internals.customizes_optimizer_state(self._local):
            return matcher.as_trial(Trial(place.name), finish)
        return finish

    def _parse(self, node: Node, *, may_guess: bool) -> _Saved | None:
        """None unless the node is an optimizer's."""
        saved = entries(node) or {}
        states, listed = entries(saved.get("state")), groups.parse_groups(saved.get("param_groups"))
        if states is None or listed is None:
            return None
        roles = self._roles_by_name.values()
        by_position = groups.names_by_position(listed, self._names)
        names: dict[Hashable, str] = {}
        guessed: list[str] = []
        if not any(role.cut for role in roles):
            names = groups.names_for_numbers(listed, self._names)
            if not names and may_guess:
                guessed = self._renamed_by_hooks(by_position)
                names = by_position if guessed else {}
        # A parameter that is not in the state is called "0", "1" and so on, unless the optimizer was given names.
        has_real_names = all(role.keys for role in roles) or all(group.given for group in listed)
        is_by_name = has_real_names and not (names and names == by_position)
        if names:
            states = {names.get(key, key): child for key, child in states.items()}
            listed = [group._replace(names=[names[name] for name in group.names]) for group in listed]
        return _Saved(states, listed, is_by_name, guessed)

    def _renamed_by_hooks(self, by_position: dict[Hashable, str]) -> list[str]:
        """The parameters whose names are not the saved ones, if a load hook may explain each; as weight_norm's does."""
        roles = self._roles_by_name
        changed = {old: new for old, new in by_position.items() if old != new}
        for old, new in changed.items():
            if old in roles or new in by_position or not roles[new].is_hooked:
                return []
        return list(changed.values())

    def _why_unfit(self, saved_class: str | None, saved: _Saved) -> str | None:
        if kinds.goes_by_order(self._local) and saved.states and [one.names for one in saved.groups] != self._names:
            return "its state is for all parameters in their saved order; give it the same ones in that order"
        return kinds.why_unfit(self._local, self._states.values(), saved_class, saved.groups, saved.states)

    def _match_groups(self, matcher: Matching, saved: _Saved, place: Place) -> tuple[list[Finish], dict[Any, Finish]]:
        """What the options of each group become, and what each entry of `optimizer.state` does."""
        group_matcher, state_place = (
            GroupMatcher(matcher, saved.groups, place.child("param_groups")),
            place.child("state"),
        )
        wanted = self._wanted_names(matcher, group_matcher.group_of, saved.states, state_place)
        is_builtin = type(self._local).__module__.startswith("torch.optim")
        is_builtin = is_builtin and not internals.customizes_optimizer_state(self._local)
        shared: dict[str, torch.Tensor] | None = {} if not is_builtin and self._keeps_ties(matcher, saved) else None
        options, state = [], {}
        for at, group in enumerate(self._local.param_groups):
            loaded = group_matcher.match(at, self._options[at], self._names[at])
            options.append(loaded.finish)
            for param in group["params"]:
                roles = [role for role in self._roles[id(param)] if role.name in wanted and not role.is_idle]
                current = self._states.get(param)
                own = ParamStateMatcher(
                    matcher, self._local, param, current, loaded.preview, is_builtin=is_builtin, shared=shared
                )
                state[param] = own.match(roles, saved.states, state_place)
        general = {key: child for key, child in saved.states.items() if key not in group_matcher.group_of}
        for key in self._general | general:
            if key in general or not matcher.selection.takes(state_place.child(key).name):
                state[key] = matcher.match(self._general.get(key), general.get(key, ABSENT), state_place.child(key))
        return options, state

    def _keeps_ties(self, matcher: Matching, saved: _Saved) -> bool:
        """Whether a tensor that several parameters shared is to be one again. Under FSDP1 all of them only seem to."""
        nodes = (one for state in saved.states.values() for one in references(state))
        was_flat = any(matcher.saved.was_flat(info) for info in map(matcher.saved.info, nodes) if info)
        return not was_flat and not any(role.cut for role in self._roles_by_name.values())

    def _wanted_names(
        self, matcher: Matching, saved_names: Mapping[Any, int], states: dict[Hashable, Node], place: Place
    ) -> set[str]:
        """The parameters whose state is to be loaded. The others go into the findings."""
        selection, roles, wanted = matcher.selection, self._roles_by_name, set()
        for role in roles.values():
            name = place.child(role.name).name
            matcher.claimed.add(name)
            inside = (f"{name}/{key}" for key in entries(states.get(role.name)) or ())
            # Excluding a parameter excludes its optimizer state too.
            is_excluded = bool(selection.exclude) and role.keys is not None and name_of(role.keys) in selection.exclude
            if is_excluded or not (selection.takes(name) or any(map(selection.takes, inside))):
                matcher.skip(None, name)
            elif role.name in saved_names:
                wanted.add(role.name)
            else:
                matcher.findings.missing.append(name)
                if role.keys is None:
                    matcher.findings.hints.append(_UNNAMED)
        modules = {role.keys[:-1] for role in roles.values() if role.keys}
        for other in (name for name in saved_names if name not in roles):
            if any(name_of((*module, other)) in selection.exclude for module in modules):
                matcher.findings.unasked.append(place.child(other).name)
            else:
                matcher.surplus(place.child(other))
        return wanted

    def _restore(self, loaded: restoring.Loaded) -> None:
        for key in [key for key, value in loaded.state.items() if value is None and torch.is_tensor(key)]:
            del loaded.state[key]  # a parameter that had no state
        restoring.restore(self._local, loaded)
        if self._local is not self.owner:
            restoring.set_options(self.owner.param_groups, loaded.options)


def _finished(finishes: dict[Any, Finish]) -> dict[Any, Any]:
    return {key: finish() for key, finish in finishes.items()}
