"""Add golden checkpoints: `python -m spec.conformance.generate NAME...`, from the repository's root.

The real writer runs on real ranks. What is expected of the result comes from the case's description alone.
"""

import argparse
import functools
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import zckpt
from spec.conformance.cases import ABSENT, CASES, Custom, Differing, Each, GlobalGenerators, Split, seed_generators
from spec.conformance.neutral import owned_form, tensor_form, value_form
from spec.conformance.run import GOLDEN, OPTIONAL, reseal
from tests.support.ranks import on_ranks
from zckpt.engine.chunks.writer import Encoding
from zckpt.format.sealing import FORMAT_VERSION


def expectations(case):
    make_state, world_size = case.reshard or (case.state, case.world_size)
    state, tensors, owners, held = make_state(), {}, {}, {}

    def describe(value, keys, ranks=range(world_size)):
        if value is ABSENT:
            return ["absent"]
        if isinstance(value, Each):
            return [
                "per_rank",
                [
                    value_form(own, functools.partial(describe, ranks=[rank]), (*keys, rank))
                    for rank, own in enumerate(value.values)
                ],
            ]
        if isinstance(value, Custom):
            return ["object", value.type, value_form(value.value, describe, keys)]
        if isinstance(value, Differing):
            return describe_copies(value.arrays, "/".join(keys))
        if isinstance(value, np.ndarray):
            value = Split(value, [[...] if rank in ranks else [] for rank in range(world_size)])
        name = "/".join(map(str, keys))
        tensors[name] = tensor_form(value.whole)
        owners[name] = [_owned(value, regions) for regions in value.by_rank]
        return ["tensor", name]

    def describe_copies(arrays, name):
        forms = [tensor_form(array) for array in arrays]
        lowest_ranks = [forms.index(form) for form in forms]
        held[name] = [f"zckpt.rank_copies/{name}/{lowest}" if lowest else name for lowest in lowest_ranks]
        tensors.update(zip(held[name], forms, strict=True))
        return ["tensor", name]

    if any(isinstance(value, GlobalGenerators) for value in state.values()):
        return {"features": [], "tensors": {}, "owners": {}}
    values = {
        "world_size": world_size,
        "step": case.options.get("step"),
        "metadata": value_form(case.options.get("metadata", {}), describe),
        "state": value_form(state, describe),
    }
    features = ["compression"] if case.options.get("compression") else []
    features += sorted(OPTIONAL.intersection(tensor["dtype"] for tensor in tensors.values()))
    expected = {"features": features, "tensors": tensors, "owners": owners, "values": values}
    return expected | {"held": held} if held else expected


def _owned(split, regions):
    owned = np.zeros(split.whole.size if split.flat else split.whole.shape, bool)
    for region in regions:
        owned[region] = True
    return owned_form(owned)


def _as_rank(value, rank):
    """What one rank holds of a case's state."""
    if isinstance(value, Split) and value.flat:
        spans, elements = value.by_rank[rank], value.whole.ravel()
        starts = [span.start or 0 for span in spans]
        return zckpt.FlatShard([elements[span] for span in spans], shape=value.whole.shape, start=starts)
    if isinstance(value, Split):
        boxes = [np.index_exp[box] for box in value.by_rank[rank]]
        offsets = [[axis.start or 0 for axis in box] + [0] * (value.whole.ndim - len(box)) for box in boxes]
        return zckpt.Shard([value.whole[box] for box in boxes], shape=value.whole.shape, offset=offsets)
    if isinstance(value, Each):
        return zckpt.PerRank(value.values[rank])
    if isinstance(value, Custom):
        return zckpt.Opaque(value.type, value.value)
    if isinstance(value, GlobalGenerators):
        seed_generators()
        return zckpt.RngState()
    if type(value) is dict:
        return {key: _as_rank(item, rank) for key, item in value.items() if not _is_absent(item, rank)}
    return value


def _is_absent(value, rank):
    return isinstance(value, Each) and value.values[rank] is ABSENT


def save_on_rank(rank, case, path, **options):
    # The block size is a field of the format, but not an option of zckpt.save.
    encoding = functools.partial(Encoding, block_size=case.block_size) if case.block_size else Encoding
    with mock.patch("zckpt.engine.save.request.Encoding", encoding):
        zckpt.save(path, _as_rank((case.live or case.state)(), rank), **case.options, **options)


def write_checkpoint(case, path):
    if case.overwrites_object_store:
        from tests.support.minio import running_minio

        with running_minio() as server:
            url = server.new_url()
            save = functools.partial(save_on_rank, overwrite=True, storage_options=server.options)
            for _ in range(2):
                on_ranks(case.world_size, save, case, url)
            for name in server.names(url):
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (path / name).write_bytes(server.get(f"{url}/{name}"))
    elif case.reshard:
        on_ranks(case.world_size, save_on_rank, case, source := f"{path}.before")
        zckpt.reshard(source, path, world_size=case.reshard[1])
    else:
        on_ranks(case.world_size, save_on_rank, case, path)
    if case.newer_minor:
        _add_unknown_members(path)


def _add_unknown_members(path):
    """What a writer of a later minor version might leave: a new member in every kind of object."""
    manifest = json.loads((path / "manifest.json").read_bytes())
    parts = {file: json.loads(file.read_bytes()) for file in path.glob("index/*.json")}
    entries = [entry for part in parts.values() for listed in part["arrays"].values() for entry in listed]
    tagged = [node for node in manifest["state"].values() if "$" in node]
    tables = [*manifest["tensors"].values(), *manifest["layouts"], *manifest["parts"]]
    for member in (manifest, *tables, *tagged, *parts.values(), *entries):
        member["from_the_future"] = {"list": [1, None]}
    manifest["format_version"] = "1.7"
    manifest["tensors"]["w"]["library"] = "jax"
    for file, document in {path / "manifest.json": manifest, **parts}.items():
        file.write_text(json.dumps(document, separators=(",", ":")))
    reseal(path, parts=True)


def _as_lines(expected):
    """JSON with a line for each tensor and value."""

    def member(value):
        if not (value and isinstance(value, dict)):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()) + "\n }"

    return "{\n" + ",\n".join(f' "{key}": {member(value)}' for key, value in expected.items()) + "\n}\n"


def generate(name, folder=GOLDEN):
    checkpoint, expected = folder / name, folder / f"{name}.json"
    if checkpoint.exists() or expected.exists():
        raise SystemExit(f"The golden case {name!r} exists, and is never replaced. Add a case under a new name.")
    if (version := CASES[name].version) != FORMAT_VERSION:
        raise SystemExit(f"{name!r} is of format {version}, and the package writes {FORMAT_VERSION}. Get it from git.")
    # On a rank as well: torch's sums depend on its number of threads.
    (text,) = on_ranks(1, lambda rank: _as_lines(expectations(CASES[name])))
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(CASES[name], Path(scratch, name))
        shutil.copytree(Path(scratch, name), checkpoint)
    expected.write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CASES, metavar="NAME", help="a case in cases.py")
    for chosen in parser.parse_args().names:
        generate(chosen)
