"""A writer that follows spec/writing.md, step by step, and uses nothing else of the specification or the package."""

import hashlib
import itertools
import json
import math
import os
import secrets

import numpy as np
import xxhash

BLOCK_SIZE = 32
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def write(final, state, edge):
    """`edge` is the longest that a chunk is on any axis."""
    folder = final.with_name(f"{final.name}.partial")
    tensors = {}
    tree = _node(state, (), tensors)
    records, layouts, writers, entries = {}, [], [], {}
    for number, (name, array) in enumerate(tensors.items()):
        path, shape = f"arrays/t{number}", list(array.shape)
        chunks = [max(1, min(edge, size)) for size in shape]
        grid = [range(math.ceil(size / length)) for size, length in zip(shape, chunks, strict=True)]
        entries[path] = [_write_chunk(folder, path, array, chunks, index) for index in itertools.product(*grid)]
        _put(folder / path / "zarr.json", _json(_array_document(array, chunks)))
        records[name] = {"dtype": array.dtype.name, "shape": shape, "path": path, "chunks": chunks}
        records[name] |= {"layout": number, "writers": number}
        cuts = [[[size, 1]] for size in shape]
        layouts.append({"kind": "mesh", "shape": shape, "cuts": cuts, "replicas": 1, "ranks": [[0, 0, 1, 1]]})
        writers.append([[0, 0, 1, len(entries[path])]] if entries[path] else [])

    part = _json({"arrays": entries, "values": {}})
    _put(folder / "index/00000.json", part)
    _put(folder / "zarr.json", _json(GROUP))
    _put(folder / "arrays/zarr.json", _json(GROUP))

    manifest = {"format_version": "1.1", "required_features": [], "id": secrets.token_hex(16), "world_size": 1}
    manifest |= {"step": None, "metadata": {}, "root": "", "packed": False, "compression": None}
    manifest |= {"block_size": BLOCK_SIZE, "state": tree, "tensors": records, "layouts": layouts, "writers": writers}
    manifest["parts"] = [{"rank": 0, "size": len(part), "sha256": hashlib.sha256(part).hexdigest()}]
    rest = b'",' + _json(manifest)[1:]
    _put(folder / "manifest.json", b'{"manifest_sha256":"' + hashlib.sha256(rest).hexdigest().encode() + rest)

    for path in [*folder.rglob("*"), folder]:
        _sync(path)
    folder.rename(final)
    _sync(final.parent)


def _node(value, keys, tensors):
    if isinstance(value, np.ndarray):
        name = "/".join(map(str, keys))
        tensors[name] = value
        return {"$": "tensor", "name": name}
    if type(value) is int and abs(value) > 2**53 - 1:
        return {"$": "int", "value": hex(value)}
    if type(value) is float and repr(value) in ("inf", "-inf", "nan", "-0.0"):
        return {"$": "float", "value": repr(value)}
    if type(value) is list:
        return [_node(item, (*keys, at), tensors) for at, item in enumerate(value)]
    if type(value) is dict:
        pairs = [[key, _node(item, (*keys, key), tensors)] for key, item in value.items()]
        is_plain = all(type(key) is str and key != "$" for key in value)
        return dict(pairs) if is_plain else {"$": "dict", "value": pairs}
    return value


def _write_chunk(folder, path, array, chunks, index):
    inside = array[(*(slice(at * edge, (at + 1) * edge) for at, edge in zip(index, chunks, strict=True)), ...)]
    padded = np.zeros(chunks, array.dtype)
    padded[(*map(slice, inside.shape), ...)] = inside
    data = padded.tobytes()
    file = f"{path}/c" + "".join(f".{at}" for at in index)
    _put(folder / file, data)
    blocks = [data[at : at + BLOCK_SIZE] for at in range(0, len(data), BLOCK_SIZE)]
    return {
        "chunk": index,
        "file": file,
        "offset": 0,
        "length": len(data),
        "sha256": [hashlib.sha256(block).hexdigest() for block in blocks],
        "xxh3": [xxhash.xxh3_64_hexdigest(block) for block in blocks],
    }


def _array_document(array, chunks):
    fill_values = {"b": False, "i": 0, "u": 0, "c": ["NaN", "NaN"]}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": array.shape,
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fill_values.get(array.dtype.kind, "NaN"),
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "attributes": {},
    }


def _json(document):
    return json.dumps(document, allow_nan=False).encode()


def _put(file, data):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)


def _sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
