"""Recognise DeepSpeed's files. Each is a file from `torch.save`, but under ZeRO none of them holds the whole model.

| File | Holds |
|---|---|
| `*_model_states.pt`, ZeRO-1 and -2 | The weights in the precision of training, without their float32 masters |
| `*_model_states.pt`, ZeRO-3 | The buffers, and a placeholder for each parameter |
| `*_optim_states.pt` | One rank's part of the flattened masters and moments |
"""

import copy
from typing import Any

from zckpt.convert.state.contents import Refused, Stored, log
from zckpt.errors import UnsupportedValueError

_REMEDY = "Name the folder that it lies in, which zckpt reads as a whole, as zero_to_fp32.py does"
# A placeholder is empty. In older versions it has one element, which means nothing.
_PLACEHOLDER_SHAPES = ((0,), (1,))


def without_placeholders(state: dict[Any, Any], path: str) -> dict[Any, Any]:
    """The state, in which ZeRO-3's placeholders refuse to be converted. Warns of what lies in DeepSpeed's other files.

    A state that is not DeepSpeed's is returned as it is.
    """
    if "zero_stage" in _dict_at(state, "optimizer_state_dict"):
        log.warning("%s holds only one rank's part of a DeepSpeed ZeRO optimizer, flattened. %s.", path, _REMEDY)
    module = _dict_at(state, "module")
    if not module or not any(key in state for key in ("ds_version", "ds_config", "param_shapes")):
        return state
    if state.get("mp_world_size") not in (None, 1):
        log.warning("%s holds only one model-parallel rank's part of a DeepSpeed model.", path)
    placeholders = placeholder_names(state)
    if not placeholders:
        if state.get("param_shapes"):
            log.warning(
                "%s is the model file of a DeepSpeed ZeRO checkpoint. The float32 master weights and the optimizer's "
                "state lie in *_optim_states.pt, and are not read. %s.",
                path,
                _REMEDY,
            )
        return state
    result = copy.copy(state)
    result["module"] = copy.copy(module)
    for name in placeholders:
        text = f"{name!r} in {path} is a placeholder: DeepSpeed's ZeRO-3 keeps its values in *_optim_states.pt."
        result["module"][name] = Refused(UnsupportedValueError(f"{text} {_REMEDY}."))
    return result


def placeholder_names(state: dict[Any, Any]) -> list[str]:
    """The names of the module's tensors that do not hold their parameter's values."""
    shapes = {name: tuple(value.shape) for name, value in state["module"].items() if isinstance(value, Stored)}
    true_shapes = _true_shapes(state)
    # Buffers are never partitioned. Tied parameters are, though they have no true shape under their later names.
    buffers = state.get("buffer_names") or ()
    suspects = [name for name, shape in shapes.items() if shape in _PLACEHOLDER_SHAPES and name not in buffers]
    stage = _dict_at(_dict_at(state, "ds_config"), "zero_optimization").get("stage")
    is_partitioned = stage == 3 or any(true_shapes.get(name, shapes[name]) != shapes[name] for name in suspects)
    return suspects if is_partitioned else []


def _true_shapes(state: dict[Any, Any]) -> dict[str, tuple[int, ...]]:
    """Of the parameters. Newer versions list them for each of the optimizer's groups, and older ones all together."""
    listed = state.get("param_shapes")
    groups = listed if isinstance(listed, list) else [listed]
    shapes: dict[str, tuple[int, ...]] = {}
    for group in (*groups, state.get("frozen_param_shapes")):
        if isinstance(group, dict):
            shapes |= {name: tuple(shape) for name, shape in group.items() if isinstance(shape, tuple | list)}
    return shapes


def _dict_at(mapping: dict[Any, Any], key: str) -> dict[Any, Any]:
    value = mapping.get(key)
    return value if isinstance(value, dict) else {}
