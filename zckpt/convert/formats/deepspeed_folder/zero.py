"""The masters and moments in the optimizer files of a ZeRO checkpoint, as whole tensors by parameter name."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zckpt.convert.files.inputs import interpreting
from zckpt.convert.formats.deepspeed_folder import pieces
from zckpt.convert.formats.deepspeed_folder.names import unsupported
from zckpt.convert.formats.deepspeed_folder.pieces import Layout, Run
from zckpt.convert.formats.deepspeed_folder.rank_files import RankFile, is_same, mixed, or_refused
from zckpt.convert.formats.torch_file import part_of
from zckpt.convert.state.contents import Refused, Stored
from zckpt.engine.state.buffers import CastBuffer
from zckpt.errors import UnsupportedValueError
from zckpt.format.dtypes import carrier
from zckpt.plan.boxes import Index

KIND = "a file of a DeepSpeed checkpoint"
_SAMPLE_ELEMENTS = 1024


class _Rank(NamedTuple):
    """One rank's optimizer file."""

    path: str
    #: The state of DeepSpeed's optimizer.
    wrapper: dict[str, Any]
    #: The flat masters, one for each group or, under ZeRO-3, each sub-group.
    masters: list[Stored]
    #: The `state_dict` of the optimizer that steps them. None if only its tensors were saved.
    base: dict[str, Any] | None

    def state(self, number: int) -> dict[Any, Any]:
        """What the optimizer keeps for one of `masters`."""
        return {} if self.base is None else dict(self.base["state"].get(number, {}))

    def summary(self) -> dict[str, Any]:
        """What is the same on all ranks of one save, by its description. One `step` stands for all."""
        states = [self.state(number) for number in range(len(self.masters))]
        return {
            "the optimizer's step": states[0].get("step"),
            "the optimizer's state": [list(state) for state in states],
            "the optimizer's groups": self.base and self.base["param_groups"],
            "the dtypes of the masters": [master.dtype for master in self.masters],
            **{key: self.wrapper.get(key) for key in ("zero_stage", "loss_scaler", "param_alignment_paddings")},
        }


class ZeroState:
    """The optimizer files of all ranks. `model` is rank 0's model file, which has the names and shapes."""

    def __init__(self, files: Sequence[RankFile], model: RankFile, *, is_zero_3: bool) -> None:
        """Raises for a file that does not fit the others."""
        self._model_path, self._is_zero_3 = model.path, is_zero_3
        listed = model.values["param_shapes"]
        self._shapes = [{name: tuple(shape) for name, shape in group.items()} for group in listed]
        self._ranks = [self._parse(file, len(files)) for file in files]
        self._require_one_save()
        self._layouts = [self._layout(number) for number in range(len(self._shapes))]
        for number in range(len(self._shapes)):
            self._require_flats(number, [rank.masters[number] for rank in self._ranks])
        #: Rank 0's state of DeepSpeed's optimizer.
        self.wrapper = self._ranks[0].wrapper

    def _parse(self, file: RankFile, ranks: int) -> _Rank:
        with interpreting(file.path, KIND):
            wrapper = file.values["optimizer_state_dict"]
            if wrapper.get("ds_zero_partition_groups"):
                raise unsupported(file.path, "MoE layers")
            if ("fp32_flat_groups" in wrapper) != self._is_zero_3:
                raise mixed(file.path, self._model_path, "the ZeRO stage")
            counts = wrapper["partition_count"]
            if set(counts if isinstance(counts, list) else [counts]) != {ranks}:
                raise mixed(file.path, self._model_path, "the number of ranks")
            if self._is_zero_3:
                masters, base = wrapper["fp32_flat_groups"], wrapper["optimizer_state_dict"]
            else:
                masters, base = wrapper["single_partition_of_fp32_groups"], wrapper["base_optimizer_state"]
            if len(masters) != len(self._shapes):
                raise mixed(file.path, self._model_path, "the number of groups")
            return _Rank(file.path, wrapper, masters, base if isinstance(base, dict) else None)

    def _require_one_save(self) -> None:
        first, *others = self._ranks
        with interpreting(first.path, KIND):
            expected = first.summary()
        for rank in others:
            with interpreting(rank.path, KIND):
                for what, value in rank.summary().items():
                    if not is_same(value, expected[what]):
                        raise mixed(rank.path, first.path, what)

    def _layout(self, number: int) -> Layout:
        shapes, ranks = list(self._shapes[number].values()), len(self._ranks)
        if self._is_zero_3:
            return pieces.side_by_side(shapes, ranks)
        all_gaps = self._ranks[0].wrapper.get("param_alignment_paddings")
        gaps = all_gaps[number] if all_gaps else [0] * len(shapes)
        if len(gaps) != len(shapes):
            raise mixed(self._ranks[0].path, self._model_path, "the number of parameters")
        return pieces.end_to_end(shapes, gaps, ranks)

    def _require_flats(self, number: int, flats: Sequence[Stored]) -> None:
        """Each rank's must have the length that the shapes give, with or without the padding at the end."""
        layout = self._layouts[number]
        for at, (rank, flat) in enumerate(zip(self._ranks, flats, strict=True)):
            shapes = [(layout.part_length,)]
            if layout.used_length is not None:
                shapes.append((max(0, min(layout.part_length, layout.used_length - at * layout.part_length)),))
            with interpreting(rank.path, KIND):
                if flat.shape not in shapes or flat.dtype != flats[0].dtype:
                    raise mixed(rank.path, self._model_path, "the sizes of the parameters")
                part_of(flat, 0, flat.shape)  # it must be contiguous

    def _parameters(self, number: int) -> list[tuple[str, Index, list[Run]]]:
        pairs = zip(self._shapes[number].items(), self._layouts[number].runs, strict=True)
        return [(name, shape, runs) for (name, shape), runs in pairs]

    def masters(self) -> dict[str, Stored]:
        """The master of each parameter that is trained."""
        found: dict[str, Stored] = {}
        for number in range(len(self._shapes)):
            flats = [rank.masters[number] for rank in self._ranks]
            found |= {name: pieces.joined(shape, runs, flats) for name, shape, runs in self._parameters(number)}
        return found

    def steps_taken(self) -> int | None:
        """The optimizer's count of its steps, if it has one."""
        step = self._ranks[0].state(0).get("step")
        if isinstance(step, Stored) and not step.shape:
            value = np.empty((), np.float64)
            CastBuffer(step.buffer, step.dtype, "float64").read((), value.view(carrier("float64")))
            return int(value)
        return step if isinstance(step, int) else None

    def files_that_fit(self, weights: dict[str, Any]) -> dict[str, bool]:
        """By path, whether a sample of the file's masters rounds to the model file's weights. Not for ZeRO-3."""
        longest: dict[int, tuple[Run, int, Stored]] = {}
        for number in range(len(self._shapes)):
            for name, shape, runs in self._parameters(number):
                weight = weights.get(name)
                if not isinstance(weight, Stored) or weight.shape != shape or weight.order:
                    continue
                for run in runs:
                    if run.rank not in longest or run.length > longest[run.rank][0].length:
                        longest[run.rank] = run, number, weight
        fits = {}
        for at, (run, number, weight) in longest.items():
            rank, shape = self._ranks[at], (min(run.length, _SAMPLE_ELEMENTS),)
            master = part_of(rank.masters[number], run.offset, shape)
            rounded = Stored(weight.dtype, shape, CastBuffer(master.buffer, master.dtype, weight.dtype), "torch")
            fits[rank.path] = is_same(rounded, part_of(weight, run.start, shape))
        return fits

    def optimizer(self) -> dict[str, Any] | Refused:
        """As zckpt saves a torch optimizer: its `state_dict`, with names in place of numbers."""
        first = self._ranks[0]
        if first.base is None:
            return self._refused("was saved with elastic_checkpoint, and so without its groups")
        groups = first.base["param_groups"]
        if any(group.get("use_muon") for group in groups):
            return self._refused("is Muon, whose state is not cut as the weights are")
        if [number for group in groups for number in group["params"]] != list(range(len(self._shapes))):
            return self._refused("has other parameters than DeepSpeed's masters")
        state: dict[str, dict[Any, Any]] = {}
        for number in range(len(self._shapes)):
            for key, value in first.state(number).items():
                by_name = self._entry(number, key, value)
                if by_name is None:
                    return self._refused(f"has the state {key!r}, which is not shaped like the weights")
                for name, own in by_name.items():
                    state.setdefault(name, {})[key] = own
        listed = [self._named_group(group) for group in groups]
        return {"state": state, "param_groups": or_refused(listed, first.path)}

    def _entry(self, number: int, key: Any, value: Any) -> dict[str, Any] | None:
        """Each parameter's share of one entry in the state of a master. None if it cannot be shared out."""
        if isinstance(value, bool | int | float | None):
            return dict.fromkeys(self._shapes[number], value)
        if not isinstance(value, Stored) or value.shape not in ((), (self._layouts[number].part_length,)):
            return None
        if not value.shape:  # one each, since a tied `step` would be counted up once for every parameter
            return {name: dataclasses.replace(value) for name in self._shapes[number]}
        flats = [rank.state(number)[key] for rank in self._ranks]
        self._require_flats(number, flats)
        return {name: pieces.joined(shape, runs, flats) for name, shape, runs in self._parameters(number)}

    def _named_group(self, group: dict[str, Any]) -> dict[str, Any]:
        options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        return options | {"params": [name for number in group["params"] for name in self._shapes[number]]}

    def _refused(self, why: str) -> Refused:
        text = f"The optimizer in {self._ranks[0].path} {why}, so zckpt does not read it. Take only 'model'."
        return Refused(UnsupportedValueError(text))
