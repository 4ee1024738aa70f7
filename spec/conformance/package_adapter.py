"""The zckpt package, speaking the conformance protocol: `python -m spec.conformance.package_adapter`."""

import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import zckpt
from spec.conformance.neutral import owned_form, tensor_form, value_form
from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.strict import verify_strictly
from zckpt.format.manifest import decode_manifest
from zckpt.format.rank_copies import choose
from zckpt.storage import locate

KINDS = {
    zckpt.UnsupportedVersionError: "unsupported",
    zckpt.CorruptCheckpointError: "corrupt",
    zckpt.CheckpointNotFoundError: "not_found",
    KeyError: "not_found",
}


def describe(path, value, keys):
    other = functools.partial(describe, path)
    if isinstance(value, zckpt.LazyArray):
        return ["tensor", value.name]
    if isinstance(value, zckpt.Opaque):
        return ["object", value.type, value_form(value.value, other)]
    if isinstance(value, Sequence):
        # The sequence has None for a rank without a value, so the parts have to tell.
        source, name = Source.open(locate(path)), value._name
        forms = [value_form(own, other) for own in value]
        has_value = [name in source.rank_values(rank, name) for rank in range(len(forms))]
        return ["per_rank", [form if has else ["absent"] for form, has in zip(forms, has_value, strict=True)]]
    raise TypeError(f"{value!r} has no neutral form")


def owners(checkpoint, name):
    owned = np.zeros((checkpoint.world_size, *checkpoint[name].shape), bool)
    for region in checkpoint.regions(name):
        box = [slice(start, start + length) for start, length in zip(region.offset, region.shape, strict=True)]
        owned[(list(region.ranks), *box)] = True
    return [owned_form(own) for own in owned]


def held(path, name):
    """A load makes this choice on each of its ranks."""
    manifest = decode_manifest(Path(path, "manifest.json").read_bytes(), "manifest.json")
    size = manifest.world_size
    return [choose(manifest.rank_copies, name, rank, size).tensor for rank in range(size)]


def read(checkpoint, name):
    """A rank copy is no entry of the state, so the package gives it only as the value of a rank that held it."""
    if name in checkpoint:
        return np.asarray(checkpoint[name])
    for entry in checkpoint:
        if name in (names := held(checkpoint.path, entry)):
            return checkpoint.read_rank(names.index(name))[entry]
    raise KeyError(name)


def answer(op, path=None, name=None):
    if op == "features":
        return {"unsupported": [], "version": "1.1", "required_features": ["float4_e2m1fn_x2"], "strict": True}
    if op == "strict":
        report = verify_strictly(locate(path))
        return {"rules": report.rules, "message": " ".join(report.problems)}
    if op == "verify":
        report = zckpt.verify(path)
        return {"ok": True} if report.ok else {"error": "corrupt", "message": report.problems[0]}
    checkpoint = zckpt.open(path)
    if op == "tensor":
        return tensor_form(read(checkpoint, name))
    if op == "held":
        return {"held": held(path, name)}
    if op == "owners":
        return {"owners": owners(checkpoint, name)}
    return {
        "world_size": checkpoint.world_size,
        "step": checkpoint.step,
        "metadata": value_form(checkpoint.metadata, functools.partial(describe, path)),
        "state": value_form(checkpoint.state, functools.partial(describe, path)),
    }


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            result = answer(**json.loads(line))
        except tuple(KINDS) as error:
            result = {"error": next(KINDS[cls] for cls in KINDS if isinstance(error, cls)), "message": str(error)}
        print(json.dumps(result), flush=True)
