"""The rule for a DeepSpeed engine, which is saved as the parts that a loop without DeepSpeed would have.

| Part | Is | A load |
|---|---|---|
| `model` | The module's entries, with the masters for its weights | Needs it |
| `optim` | The optimizer, by parameter name | Needs it, unless an engine without one was saved |
| `lr_scheduler` | The scheduler | The same |
| `loss_scaler`, `grad_scaler` | The scale of a float16 loss | Does without |
| `global_steps`, `global_samples`, `skipped_steps` | The engine's counters | Does without |

An engine is also a module. So it takes the entries of a saved module as its weights, and it stays just a module in a
state that has its optimizer as another value.
"""

from collections.abc import Container, Hashable, Iterable
from typing import Any

from zckpt.engine.load.match.finish import Finish, Unchanged, all_unchanged
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place, Rule
from zckpt.engine.load.match.saved import ABSENT
from zckpt.engine.load.placing import WholeJob
from zckpt.engine.results import warn
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import Holder
from zckpt.errors import UnsupportedValueError
from zckpt.format.names import Keys
from zckpt.format.values import Node, class_of, entries
from zckpt.torch.state.deepspeed import internals
from zckpt.torch.state.deepspeed.parts import Parts
from zckpt.torch.state.deepspeed.saved import ENGINE_CLASS, follow_module_patterns
from zckpt.torch.state.modules.holder import ModuleHolder

_OPTIONAL = ("loss_scaler", "grad_scaler", *internals.COUNTERS)
_OWN_CHECKPOINTS = "Use the engine's save_checkpoint and load_checkpoint"
_BASE_IS_LISTED = (
    "The state has a DeepSpeed engine and also the optimizer inside it, which steps only flattened masters without "
    "names. Leave the optimizer out: the engine includes it."
)


def engine_or_module(module: ModuleHolder, adapter: Adapter, in_state: Container[int]) -> Holder:
    """The holder for a module that may be an engine. `in_state` has the ids of all values in the state."""
    engine = module.entries.tree.by_clean[""].module  # torch.compile may have wrapped it
    if not internals.is_engine(engine):
        return module
    if _is_listed(engine.optimizer, in_state) and not internals.partitions_weights(engine):
        return module
    is_base_listed = _is_listed(internals.base_optimizer(engine), in_state)
    return EngineHolder(engine, module, adapter, is_base_listed=is_base_listed)


def _is_listed(optimizer: object, in_state: Container[int]) -> bool:
    return optimizer is not None and id(optimizer) in in_state


def why_not_whole(engine: Any, adapter: Adapter) -> str | None:
    """The feature that keeps zckpt from saving the engine's whole state, if any. It is the same on all ranks."""
    try:
        parts = Parts(engine, (), adapter)
        if parts.unsupported is None:
            parts.by_name()
    except UnsupportedValueError as error:
        return f"what zckpt cannot take apart ({error})"
    return parts.unsupported


class EngineHolder(MatchingHolder, WholeJob):
    """An engine. `as_module` is the holder that takes it for a module whose one child is called `module`."""

    def __init__(self, engine: Any, as_module: ModuleHolder, adapter: Adapter, *, is_base_listed: bool) -> None:
        """`is_base_listed` says that the state also has the optimizer that DeepSpeed has given its masters to."""
        super().__init__(engine)
        self._as_module, self._adapter, self._is_base_listed = as_module, adapter, is_base_listed

    def known_keys(self) -> Iterable[Hashable]:
        return self._as_module.known_keys()

    def objects(self) -> list[Any]:
        """ZeRO-3 notes in a parameter's attributes whether it is gathered."""
        return [*self._as_module.objects(), *map(vars, self.owner.parameters())]

    def _parts(self, model_keys: Keys) -> Parts:
        """Under ZeRO-3, an engine that cannot be taken apart has no weights of its own to fall back on."""
        if self._is_base_listed and internals.partitions_weights(self.owner):
            raise UnsupportedValueError(_BASE_IS_LISTED)
        parts = Parts(self.owner, model_keys, self._adapter)
        if parts.unsupported is not None and internals.partitions_weights(self.owner):
            raise _refusal(parts.unsupported)
        return parts

    def contents(self) -> Any:
        parts = self._parts(())
        if parts.unsupported is not None:
            warn(
                f"Of a DeepSpeed engine with {parts.unsupported}, zckpt saves only the model's own weights, without "
                f"masters or optimizer. {_OWN_CHECKPOINTS} to resume it."
            )
            return self._as_module.contents()
        if self._is_base_listed:
            warn(f"This checkpoint will have no masters, and so cannot be resumed exactly. {_BASE_IS_LISTED}")
            return self._as_module.contents()
        if internals.pending_micro_batches(self.owner):
            warn(
                "The DeepSpeed engine is saved between two optimizer steps, without the gradients that it has "
                "accumulated. To resume exactly, save right after the step in which global_steps goes up."
            )
        self.class_name = ENGINE_CLASS
        return parts.by_name()

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        finish = self._match(matcher, node, place)
        if not isinstance(finish, Unchanged) and internals.pending_micro_batches(self.owner):
            matcher.findings.warnings.append(
                f"The DeepSpeed engine {place.name!r} is between two optimizer steps. Its next one will use the "
                "gradients from before the load. To avoid that, finish the accumulation first, and then load."
            )
        return finish

    def _match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        saved = entries(node) or {}
        is_whole = entries(saved.get("model")) is not None or entries(saved.get("optim")) is not None
        parts = self._parts((*place.keys, "model") if is_whole else place.keys)
        if parts.unsupported is not None and is_whole:
            raise _refusal(parts.unsupported)
        names_engine = any(str(name).startswith("module.") for name in saved)
        if parts.unsupported is not None or (names_engine and not parts.has_shards):
            return self._as_module.match(matcher, node, place)
        internals.require_refresh(self.owner)
        if is_whole:
            follow_module_patterns(matcher.selection, place.name, place.child("model").name)
            return self._match_parts(matcher, parts.by_name(), node, place.under(Rule.STATE_DECIDES))
        if names_engine and self.owner.optimizer and matcher.selection.takes(place.child("optim").name):
            matcher.findings.warnings.append(
                f"{place.name!r} was saved as a module, so the DeepSpeed engine gets no optimizer state."
            )
        return self._match_weights(matcher, parts, node, place)

    def _match_weights(self, matcher: Matching, parts: Parts, node: Node, place: Place) -> Finish:
        """The node is a module's. The engine's other parts stay as they are."""
        if not any(str(name).startswith("module.") for name in parts.model.known_keys()):
            follow_module_patterns(matcher.selection, place.name, place.name)
        if place.keys == ("model",) and matcher.saved.at(("global_steps",)) is not None and self.owner.optimizer:
            matcher.findings.warnings.append(
                "The DeepSpeed engine is called 'model', and so gets only the saved 'model', without the optimizer or "
                "the counters beside it. To resume, give it another key, as in {'engine': engine}."
            )
        matcher.findings.skipped += [place.child(key).name for key in parts.by_name() if key != "model"]
        return matcher.match(parts.model, node, place)

    def _match_parts(self, matcher: Matching, own: dict[str, Any], node: Node, place: Place) -> Finish:
        """Other saved entries are passed over, as at the top level of a state."""
        saved, optional = entries(node) or {}, set(_OPTIONAL)
        if class_of(node) == ENGINE_CLASS and "optim" not in saved:  # an engine for inference
            optional |= {"optim", "lr_scheduler"}
            if "optim" in own and matcher.selection.takes(place.child("optim").name):
                matcher.findings.warnings.append(
                    f"The DeepSpeed engine {place.name!r} was saved without an optimizer, so this one's stays as it is."
                )
        finishes = {}
        for key, part in own.items():
            if key in optional and key not in saved:
                finishes[key] = matcher.skip(part, place.child(key).name)
            else:
                finishes[key] = matcher.match(part, saved.get(key, ABSENT), place.child(key))
        matcher.findings.unasked += [place.child(key).name for key in saved if key not in own]
        if all_unchanged(finishes.values()):
            return Unchanged(None)

        def finish() -> None:
            loaded = {key: one() for key, one in finishes.items()}
            for key in internals.COUNTERS:
                setattr(self.owner, key, loaded[key])

        return finish


def _refusal(feature: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"zckpt neither saves nor loads the whole state of a DeepSpeed engine with {feature}. {_OWN_CHECKPOINTS}."
    )
