"""torchtitan's checkpoint manager, saving and resuming through zckpt.

torchtitan still decides when to save, which step to resume from and which steps to delete. It also reads and writes
Hugging Face folders, whose names only its adapters know, and reads the steps that it saved through DCP. With `local`,
steps on the nodes' own disks lie between torchtitan's.
"""

import contextlib
import inspect
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torchtitan.components import checkpointer
from torchtitan.components.checkpointer import DATALOADER, EMA, MODEL, OPTIMIZER, AsyncMode
from torchtitan.tools import filesystem
from torchtitan.tools.garbage_collector import GarbageCollector

import zckpt
from zckpt.engine.load.protocol import LoadRequest
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import log, warn
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.integrations.local_steps import NO_STEP, LocalSteps, SavedStep
from zckpt.runtime import current_runtime
from zckpt.storage import locate
from zckpt.torch.adapters import dcp_matching, partial
from zckpt.torch.adapters.dcp_calls import Call
from zckpt.torch.state.objects import DcpStateful

__all__ = ["CheckpointManager"]

_RNG = "rng"
#: The methods of torchtitan's manager that are overridden or called here, with the parameters that they must have.
_HOOKS = {
    "dcp_save": ["state_dict", "checkpoint_id", "async_mode", "enable_garbage_collection", "to_hf"],
    "_load_checkpoint": ["states", "checkpoint_id", "from_hf", "from_quantized"],
    "_save": ["curr_step", "last_step"],
    "_states_to_load": ["model_only"],
    "_is_resumable_checkpoint": ["checkpoint_dir"],
    "_is_valid_checkpoint": ["checkpoint_dir"],
    "_find_load_step": ["folder", "max_step"],
    "_create_checkpoint_id": ["step", "folder"],
}


class CheckpointManager(checkpointer.CheckpointManager):  # type: ignore[misc]
    """Takes the place of torchtitan's `CheckpointManager`, with all of its options.

    Example:
        >>> config.checkpointer = CheckpointManager.Config(interval=500, async_mode="async")
    """

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's options, and some more."""

        replicas: Literal["compare", "lowest"] = "compare"
        """Where several ranks hold one name, "compare" requires them to agree; "lowest" takes the lowest rank's."""

        incremental: bool = False
        """Share the files that have not changed with the step before. Damage to one hits all steps that share it."""

        include: list[str] = field(default_factory=list)
        """If there are any, save only the model's entries that match these patterns."""

        exclude: list[str] = field(default_factory=list)
        """Leave out the frozen entries that match these patterns. A resume leaves them as they were initialized."""

        local: str | None = None
        """A folder on each node's own disk, for frequent steps between the others. Give each run its own."""

        local_every: int = 10
        """The interval of those steps."""

        local_copies: int = 2
        """How many nodes hold each of their files."""

    def __init__(self, config: Config, **components: Any) -> None:
        _require_hooks()
        super().__init__(config, **components)
        self._replicas = config.replicas
        self._is_incremental = config.incremental
        self._part = partial.part_of(config.include or None, config.exclude)
        self._model_parts = components["model_parts"]
        self.states.setdefault(_RNG, zckpt.RngState())
        # zckpt stages into pinned memory by itself, and needs no second process.
        if config.async_mode == AsyncMode.ASYNC_WITH_PINNED_MEM:
            self.async_mode = AsyncMode.ASYNC
        self._local: LocalSteps | None = None
        if config.local is not None:
            self._local = LocalSteps(
                config.local,
                config.local_every,
                config.local_copies,
                owner=locate(self.folder).url,
                replicas=config.replicas,
                incremental=config.incremental,
            )

    def load(self, step: int = NO_STEP) -> bool:
        """Load `step`, or else the newest that is not damaged. Returns whether anything was loaded."""
        self._check_part()  # now, and not hours later at the first save
        if step == NO_STEP:
            step = self._load_first_intact()
            is_loaded = step != NO_STEP or bool(super().load(NO_STEP))  # from initial_load_path, if there is one
        else:
            is_loaded = bool(super().load(step))
        if self._local and not self.load_only:
            self._local.go_on_from(max(step, 0))
        return is_loaded

    def _check_part(self) -> None:
        for model in self._model_parts:
            partial.require_what_is_trained(self._part, model)

    def _load_first_intact(self) -> int:
        """Returns the step, which may be a local one; NO_STEP if the run has none."""
        damaged: dict[int, str] = {}
        step: int = self._find_load_step()
        while True:
            local_step = self._local.resume(step, self._load_local) if self._local else None
            if local_step is not None:
                self._pass_over(damaged, local_step)
                return local_step
            if step == NO_STEP:
                break
            try:
                super().load(step)
            except zckpt.CorruptCheckpointError as error:
                damaged[step] = str(error)
                step = self._find_load_step(max_step=step - 1)
            else:
                self._pass_over(damaged, step)
                return step
        if not damaged:
            if self._local:
                self._local.require_none_lost()
            return NO_STEP
        problems = "".join(f"\n  step {number}: {problem}" for number, problem in damaged.items())
        raise zckpt.CorruptCheckpointError(
            f"No checkpoint in {self.folder} can be loaded:{problems}\n"
            "Repair one, or move them away to start from scratch."
        )

    @torch.no_grad()
    def _load_local(self, saved: SavedStep) -> int | None:
        states = self._states_to_load(model_only=False)
        state = _to_load(states)
        include, exclude = partial.part_to_load(saved.metadata, MODEL, state.keys() - {MODEL})
        with _explaining_mismatches(states):
            report = saved.load(state, reshard=True, cast=True, include=include, exclude=exclude)
        _warn_of_changes(report, states)
        if EMA in self.states and EMA not in states:
            self.states[EMA].load_state_dict({})  # as torchtitan does, so that it starts from the loaded weights
        return report.step

    def _pass_over(self, damaged: dict[int, str], loaded: int) -> None:
        """Rename the damaged steps, or rotation would keep them and delete the good ones."""

        def set_aside() -> None:
            for step in damaged:
                locate(self._create_checkpoint_id(step)).rename(f"step-{step}.corrupt-{secrets.token_hex(4)}")

        if damaged and not self.load_only:
            _team().lead("set damaged steps aside", set_aside)
        for step, problem in damaged.items():
            warn(f"{self._create_checkpoint_id(step)} is damaged, so step {loaded} was restored. {problem}")

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        return self._is_dcp(checkpoint_dir) or locate(checkpoint_dir).holds_checkpoint()

    def _is_valid_checkpoint(self, checkpoint_dir: str) -> bool:
        """Rotation deletes every step for which this is false."""
        return locate(checkpoint_dir).holds_checkpoint() or bool(super()._is_valid_checkpoint(checkpoint_dir))

    def _is_dcp(self, folder: str) -> bool:
        return bool(super()._is_resumable_checkpoint(folder))

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf or self._is_dcp(checkpoint_id):
            own = {key: value for key, value in states.items() if not isinstance(value, zckpt.RngState)}
            super()._load_checkpoint(own, checkpoint_id, from_hf=from_hf, from_quantized=from_quantized)
            return
        state = _to_load(states)
        include, exclude = _part_to_load(checkpoint_id, state)
        request = LoadRequest(
            path=checkpoint_id, state=state, reshard=True, cast=True, include=include, exclude=exclude
        )
        with _explaining_mismatches(states):
            report = dcp_matching.load(Call(state=state, group=None), request, timeout=None)
        _warn_of_changes(report, states)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self._local is None or self.load_only:
            return bool(super()._save(curr_step, last_step))
        if super()._save(curr_step, last_step):
            self._local.note_own_save(curr_step)
            return True
        if not self._local.is_due(curr_step):
            return False
        self.maybe_wait_for_saving()
        state = self.states | {MODEL: dict(self.states[MODEL].state_dict())}
        self._local.save(curr_step, state, partial.metadata_of(self._part), self._part, MODEL)
        return True

    def close(self) -> None:
        """Wait for the last saves."""
        local, self._local = getattr(self, "_local", None), None  # __del__ calls this too, even if __init__ failed
        try:
            super().close()
        finally:
            if local:
                local.finish()

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: AsyncMode,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Future[zckpt.SaveResult] | None:
        """Save one step. `state_dict` has the model's tensors at its top level, beside the other states."""
        if self._local:
            self._local.remove_later_steps()
        _team().lead("clear the step's folder", lambda: self._clear(checkpoint_id, to_hf=to_hf))
        if to_hf:
            super().dcp_save(state_dict, checkpoint_id, async_mode, enable_garbage_collection, to_hf)
            return None
        self._check_part()
        others = {key: value for key, value in state_dict.items() if key in self.states}
        state = {MODEL: {key: value for key, value in state_dict.items() if key not in others}, **others}
        step = int(checkpoint_id.rpartition("-")[2])
        request = SaveRequest(
            path=checkpoint_id,
            state=state,
            step=step,
            metadata=partial.metadata_of(self._part),
            overwrite=True,
            replicas=self._replicas,
            include=self._part.include,
            exclude=self._part.exclude,
            select_within=MODEL,
            base=self.folder if self._is_incremental else None,
            choose_base=lambda: self._base_for(step),
        )
        runtime = current_runtime()
        if async_mode != AsyncMode.DISABLED:
            return background.async_save(runtime, runtime.communicator(None, None), request)
        background.save(runtime, runtime.communicator(None, None), request)
        if enable_garbage_collection:
            GarbageCollector.collect("After a checkpoint.")
        return None

    def _base_for(self, step: int) -> str | None:
        """The name of the last step's folder, up to this one."""
        last = self._find_load_step(max_step=step)
        return None if last == NO_STEP else os.path.basename(self._create_checkpoint_id(last))

    def _clear(self, checkpoint_id: str, *, to_hf: bool) -> None:
        """Remove what killed saves have left, and a step of another format that torchtitan would write over."""
        locate(self.folder).sweep()
        folder = locate(checkpoint_id)
        if folder.holds_checkpoint():
            if to_hf:
                folder.remove()
        elif folder.is_occupied() and not to_hf:
            log.warning("Replacing %s, which is not a zckpt checkpoint.", checkpoint_id)
            filesystem.rmtree(checkpoint_id)


def _team() -> Team:
    background.wait_until_idle()  # a local save, of which torchtitan knows nothing, may be voting
    return Team(current_runtime().communicator(None, None))


def _to_load(states: dict[str, Any]) -> dict[str, Any]:
    """Wrapped, an object's tensors must be in the checkpoint. A data loader's state may change its structure."""
    return states | {key: DcpStateful(states[key]) for key in (MODEL, OPTIMIZER, EMA) if key in states}


@contextlib.contextmanager
def _explaining_mismatches(states: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (zckpt.StateMismatchError, zckpt.PartialLoadError) as error:
        if len(states) > 1:
            error.add_note(
                f"To load only a part, use checkpointer.exclude_from_loading: {DATALOADER!r} cannot resume at "
                "another data-parallel degree. A last step that holds only the model loads as initial_load_path."
            )
        raise


def _warn_of_changes(report: zckpt.LoadReport, states: dict[str, Any]) -> None:
    partial.warn_if_partial(report.metadata, report.path)
    if report.cast and OPTIMIZER in states:
        warn(f"{len(report.cast)} tensors of {report.path}, such as {report.cast[0]!r}, got another dtype.")


def _part_to_load(checkpoint_id: str, state: dict[str, Any]) -> partial.Part:
    def read() -> partial.Part:
        if MODEL not in state or not locate(checkpoint_id).holds_checkpoint():
            return partial.Part(None, None)
        return partial.part_to_load(zckpt.open(checkpoint_id).metadata, MODEL, [key for key in state if key != MODEL])

    return _team().lead("read the metadata", read, decision=partial.Part)


def _require_hooks() -> None:
    """Without this check, a torchtitan that has renamed a method would go on saving through DCP."""
    for name, parameters in _HOOKS.items():
        method = getattr(checkpointer.CheckpointManager, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != parameters:
            raise zckpt.CheckpointError(
                f"This torchtitan's CheckpointManager has no {name}({', '.join(parameters)}), which zckpt needs. "
                "Install torchtitan 0.4, or a newer zckpt."
            )
