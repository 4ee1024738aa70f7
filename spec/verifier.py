"""The optional half of the reference reader: values, and verification as version 1.0 defines it.

Like reader.py, on which it builds, it follows reading.md and owes nothing to the package. It also needs xxhash.
Values come back as the FORMs of conformance/README.md, which keep every type without building any object.
"""

import base64
import collections
import contextlib
import itertools
import math
import os
import re
import struct
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from spec import reader
from spec.reader import MAX_RANKS, STORED_AS, CheckpointError, _check, _count_ranks, _get, _shape, _size

MAX_NESTING, MAX_OWNERS = 128, 2**20
MAPPING_TAGS = ("dict", "ordered_dict", "counter", "default_dict")
NAMED_FLOATS = {text: struct.pack(">d", float(text)).hex() for text in ("inf", "-inf", "nan", "-0.0")}
#: The kind of FORM that the value of each built-in object type has. A plain string is its own FORM.
OBJECT_KINDS = {
    **dict.fromkeys(["python.Namespace", "python.SimpleNamespace"], MAPPING_TAGS),
    **dict.fromkeys(["python.range", "python.slice", "python.timedelta", "python.deque", "torch.Size"], ("list",)),
    **dict.fromkeys(
        ["python.Path", "python.PurePosixPath", "python.Decimal", "python.date", "python.datetime"], ("code_points",)
    ),
    **dict.fromkeys(["numpy.dtype", "numpy.str", "torch.dtype", "torch.device", "torch.version"], ("code_points",)),
}
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def values(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The checkpoint's `world_size` and `step`, and the FORMs of its `metadata` and `state`."""
    folder = Path(os.path.realpath(path))
    manifest = reader._open(folder)
    decoder = _Decoder(folder, manifest)
    with _refusing():
        _check(1 <= _size(manifest, "world_size") <= MAX_RANKS, "'world_size' is out of range")
        step = None if manifest["step"] is None else _size(manifest, "step")
        metadata = decoder.decode(manifest["metadata"], 0, ())
        state = decoder.decode(manifest["state"], 0, ("tensor", "per_rank"))
        _check(metadata[0] in MAPPING_TAGS and state[0] in MAPPING_TAGS, "'state' or 'metadata' is not a mapping")
    return {"world_size": manifest["world_size"], "step": step, "metadata": metadata, "state": state}


def verify(path: str | os.PathLike[str]) -> None:
    """Raise CheckpointError unless all values, layouts, parts, chunks and Zarr documents are right."""
    folder = Path(os.path.realpath(path))
    values(folder)
    manifest = reader._open(folder)
    with _refusing():
        for record in reader._part_records(manifest).values():
            for node in _get(reader._read_part(folder, manifest["root"], record), "values", dict).values():
                _Decoder(folder, manifest).decode(node, 0, ("tensor",))
        _verify_chunks(folder, manifest)
        for record in manifest["tensors"].values():
            _check_layout(_get(manifest, "layouts", list)[_size(record, "layout")], record, manifest["world_size"])
        for key, document in _zarr_documents(manifest).items():
            file, _ = reader._locate(folder, manifest["root"], key)
            _check(reader._parse(file, file.read_bytes()) == document, f"{file} does not agree with the manifest")


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """A member that is missing, or has the wrong form, shows as one of these errors."""
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise CheckpointError(f"The checkpoint is corrupt: something in it is malformed ({error!r:.200}).") from error


class _Decoder:
    """From nodes to FORMs. `references` are those of the tags `tensor` and `per_rank` that may occur in a node."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self._folder, self._manifest = folder, manifest

    def decode(self, node: Any, depth: int, references: tuple[str, ...]) -> Any:
        _check(depth < MAX_NESTING, "values nest too deeply")
        if type(node) is int:
            return ["int", str(node)]
        if type(node) is float:
            _check(math.isfinite(node), "a number overflows")
            return ["float", struct.pack(">d", node).hex()]
        if type(node) is list:
            return ["list", [self.decode(item, depth + 1, references) for item in node]]
        if type(node) is not dict:
            return node
        if "$" not in node:
            return ["dict", [[key, self.decode(item, depth + 1, references)] for key, item in node.items()]]
        return self._tagged(node, depth + 1, references)

    def _tagged(self, node: Any, below: int, references: tuple[str, ...]) -> Any:
        tag = _get(node, "$", str)
        if tag in ("tensor", "per_rank"):
            _check(tag in references, f"a {tag} node lies where none may be")
            return self._tensor(node) if tag == "tensor" else self._per_rank(node)
        if tag in MAPPING_TAGS:
            return self._mapping(node, below, references)
        if tag == "tuple":
            return [tag, [self.decode(item, below, references) for item in _get(node, "value", list)]]
        if tag in ("set", "frozenset"):
            members = [self.decode(item, below, ()) for item in _get(node, "value", list)]
            _require_distinct(members)
            return [tag, members]
        if tag == "complex":
            (one, real), (other, imaginary) = (self.decode(item, below, ()) for item in _get(node, "value", list))
            _check(one == other == "float", "a part of a complex number is not a float")
            return [tag, [real, imaginary]]
        if tag == "object":
            name, value = _get(node, "type", str), self.decode(node["value"], below, references)
            if name in OBJECT_KINDS:
                kind = "code_points" if type(value) is str else value[0]
                _check(kind in OBJECT_KINDS[name], f"the value of a {name} is of the wrong kind")
            return [tag, name, value]
        return _from_text(tag, _get(node, "value", str), node)

    def _tensor(self, node: Any) -> Any:
        _check(_get(node, "name", str) in _get(self._manifest, "tensors", dict), "a node names an unknown tensor")
        return ["tensor", node["name"]]

    def _per_rank(self, node: Any) -> Any:
        name, records = _get(node, "name", str), reader._part_records(self._manifest)
        _check(1 <= _size(node, "world_size") <= MAX_RANKS, f"the world size of {name!r} is out of range")
        forms = []
        for rank in range(node["world_size"]):
            own = {}
            if rank in records:
                own = _get(reader._read_part(self._folder, self._manifest["root"], records[rank]), "values", dict)
            forms.append(self.decode(own[name], 0, ("tensor",)) if name in own else ["absent"])
        return ["per_rank", forms]

    def _mapping(self, node: Any, below: int, references: tuple[str, ...]) -> Any:
        tag, listed = node["$"], _get(node, "value", list)
        _check(all(type(pair) is list for pair in listed), "a pair is not an array")
        pairs = [[self.decode(key, below, ()), self.decode(item, below, references)] for key, item in listed]
        _require_distinct([key for key, _ in pairs])
        if tag == "ordered_dict":
            return [tag, pairs, self.decode(node["metadata"], below, ()) if "metadata" in node else None]
        if tag == "default_dict":
            _check(node["factory"] in (None, "dict", "list", "set", "int", "float", "str"), "a factory is unknown")
            return [tag, pairs, node["factory"]]
        return [tag, pairs]


def _from_text(tag: str, text: str, node: Any) -> Any:
    if tag == "int" and re.fullmatch("-?0x[0-9a-f]+", text):
        return [tag, str(int(text, 16))]
    if tag == "float" and (text in NAMED_FLOATS or re.fullmatch("[0-9a-f]{16}", text)):
        return [tag, NAMED_FLOATS.get(text, text)]
    if tag == "scalar" and re.fullmatch("[0-9a-f]{2}" * np.dtype(STORED_AS[node["dtype"]]).itemsize, text):
        return [tag, node["dtype"], text]
    _check(tag in ("bytes", "bytearray", "str"), f"a node with the tag {tag!r:.80} is unknown or malformed")
    data = base64.b64decode(text, validate=True)
    if tag != "str":
        return [tag, data.hex()]
    decoded = data.decode(errors="surrogatepass")
    return ["code_points", [*map(ord, decoded)]] if re.search("[\ud800-\udfff]", decoded) else decoded


def _require_distinct(keys: list[Any]) -> None:
    _check(len({_identity(key) for key in keys}) == len(keys), "a mapping or set has the same key twice")


def _identity(key: Any) -> Hashable:
    """Equal for equal keys. Python compares numbers as the format does: by exact value, with each NaN apart."""
    if type(key) is not list:
        return key
    kind, value = key[0], key[-1]
    if kind == "int":
        return int(value)
    if kind == "float":
        return struct.unpack(">d", bytes.fromhex(value))[0]
    if kind == "complex":
        return complex(*struct.unpack(">dd", bytes.fromhex("".join(value))))
    if kind == "scalar":
        element = np.frombuffer(bytes.fromhex(value), np.dtype(STORED_AS[key[1]]).newbyteorder("<"))
        return (element if key[1] in reader.NUMPY_DTYPES else reader._from_bits(element, key[1])).item()
    if kind == "tuple":
        return kind, tuple(map(_identity, value))
    if kind == "frozenset":
        return kind, frozenset(map(_identity, value))
    if kind == "object":
        return object()  # A reader need not compare objects.
    _check(kind in ("bytes", "code_points"), f"a {kind} is not a key")
    return kind, str(value)


def _verify_chunks(folder: Path, manifest: dict[str, Any]) -> None:
    spans = collections.defaultdict(set)  # Tied tensors give the same ones.
    for name in _get(manifest, "tensors", dict):
        tensor = reader._find_tensor(folder, manifest, name)
        for chunk in tensor.chunks:
            blocks = reader._read_blocks(manifest, chunk)
            digests = [xxhash.xxh3_64_hexdigest(block) for block in blocks]
            _check(digests == chunk.entry["xxh3"], f"{chunk.file} does not match its XXH3")
            if manifest["compression"]:
                reader._inflate(chunk.file, bytes(blocks[0]), math.prod(tensor.edges) * tensor.dtype.itemsize)
            spans[chunk.file].add((chunk.offset, chunk.offset + chunk.length))
    for file, found in spans.items():
        starts, stops = zip(*sorted(found), strict=True)
        _check(starts == (0, *stops[:-1]), f"the chunks in {file} do not lie end to end")
        _check(file.stat().st_size == stops[-1], f"{file} does not end where its last chunk does")


def _check_layout(layout: Any, record: Any, world_size: int) -> None:
    shape, kind = _shape(layout, "shape"), layout["kind"]
    _check(list(shape) == record["shape"] and kind in ("mesh", "boxes", "flat"), "a layout does not fit its tensor")
    regions = [layout] if kind == "mesh" else _get(layout, "regions", list)
    owners = [_count_ranks(region["ranks"], world_size) for region in regions]
    _check(all(owners) and sum(owners) <= MAX_OWNERS, "a region has no owner, or a layout too many")
    if kind == "mesh":
        cuts = _get(layout, "cuts", list)
        is_cut = all(reader._is_integers(cut) and cut[0] >= 0 < cut[1] for cut in itertools.chain(*cuts))
        lengths = tuple(sum(length * count for length, count in axis) for axis in cuts)
        _check(is_cut and lengths == shape, "the cuts of a mesh do not add up")
        cells = math.prod(sum(count for _, count in axis) for axis in cuts)
        _check(owners == [_size(layout, "replicas") * cells], "a mesh has the wrong number of ranks")
    elif kind == "flat":
        stops = (_size(region, "start") + _size(region, "length") for region in regions)
        _check(all(stop <= math.prod(shape) for stop in stops), "a range lies outside its tensor")
    else:
        for region in regions:
            sides = zip(_shape(region, "offset"), _shape(region, "shape"), shape, strict=True)
            _check(all(start + length <= size for start, length, size in sides), "a box lies outside its tensor")


def _zarr_documents(manifest: dict[str, Any]) -> dict[str, Any]:
    documents: dict[str, Any] = {"zarr.json": GROUP}
    if not manifest["packed"]:
        documents["arrays/zarr.json"] = GROUP
        for record in manifest["tensors"].values():
            documents |= {f"{above.as_posix()}/zarr.json": GROUP for above in Path(record["path"]).parents[:-1]}
            documents[f"{record['path']}/zarr.json"] = _array_document(record, manifest["compression"])
    return documents


def _array_document(record: Any, compression: str | None) -> dict[str, Any]:
    dtype = record["dtype"]
    codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if compression:
        settings = {"cname": compression, "clevel": {"zstd": 1, "lz4": 5}[compression], "shuffle": "shuffle"}
        settings |= {"typesize": np.dtype(STORED_AS[dtype]).itemsize, "blocksize": 524288}
        codecs.append({"name": "blosc", "configuration": settings})
    fill_values = {"bool": False, "int": 0, "float": "NaN", "complex": ["NaN", "NaN"]}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "attributes": {},
        "shape": record["shape"],
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": record["chunks"]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": next(value for kind, value in fill_values.items() if kind in dtype),
        "codecs": codecs,
    }
