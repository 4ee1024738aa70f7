"""Give a model file the names of a live engine, which show neither torch.compile nor activation checkpointing.

DeepSpeed names the weights as `state_dict` does, and their masters as `named_parameters` does. Only the second shows a
`checkpoint_wrapper`, so the two do not even agree with each other.
"""

import copy
from collections import OrderedDict
from typing import Any

from zckpt.convert.formats.deepspeed_folder.rank_files import RankFile
from zckpt.torch.internals import module_versions, set_module_versions

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def without_wrappers(file: RankFile) -> RankFile:
    """The model file, with the wrappers' components taken out of all names."""
    values = dict(file.values)
    for key in ("module", "frozen_param_shapes", "frozen_param_fragments"):
        if values.get(key):
            values[key] = _with_clean_keys(values[key])
    if values.get("param_shapes"):
        values["param_shapes"] = list(map(_with_clean_keys, values["param_shapes"]))
    if values.get("shared_params"):
        ties = dict(values["shared_params"])  # a list of pairs in older versions
        values["shared_params"] = {_clean(name): _clean(source) for name, source in ties.items()}
    if values.get("buffer_names"):
        values["buffer_names"] = list(map(_clean, values["buffer_names"]))
    return file._replace(values=values)


def _with_clean_keys(mapping: dict[Any, Any]) -> dict[Any, Any]:
    result = copy.copy(mapping)
    result.clear()
    result.update((_clean(name), value) for name, value in mapping.items())
    versions = module_versions(mapping)
    if versions:  # a wrapper is listed before the module in it, which so replaces it
        set_module_versions(result, OrderedDict((_clean(path), version) for path, version in versions.items()))
    return result


def _clean(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
