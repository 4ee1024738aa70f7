"""Tagged JSON: Python values as JSON that keeps their types. An encoded value is called a node."""

import base64
import math
import re
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import msgspec
import numpy as np

from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format import classes
from zckpt.format.dtypes import FLOAT4_PAIRS, ITEMSIZE, numpy_dtype
from zckpt.format.labels import OMEGACONF, parse_label
from zckpt.format.limits import MAX_DEPTH, MAX_INTEGER, MAX_NESTING
from zckpt.format.names import Keys, name_of
from zckpt.format.registry import BY_NAME, Opaque, is_built_in, registration_of

Node: TypeAlias = Any

TAG = "$"
#: The member of a mapping node that names the class of the object whose state it is. Only a label.
CLASS = "class"
MAPPINGS: dict[str, type[dict[Any, Any]]] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "default_dict": defaultdict,
}
_MAPPING_TAGS = {cls: tag for tag, cls in MAPPINGS.items()}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES: dict[str | None, Any] = {None: None} | {cls.__name__: cls for cls in (dict, list, set, int, float, str)}
_NAMED_FLOATS = {struct.pack(">d", float(text)).hex(): text for text in ("inf", "-inf", "nan", "-0.0")}
_SURROGATE = re.compile("[\ud800-\udfff]")


def tag_of(node: Node) -> Any:
    """The tag of a tagged node; None for any other node."""
    return node.get(TAG) if type(node) is dict else None


def canonical(node: Node) -> bytes:
    """Equal for equal nodes. `==` would take 1, 1.0 and True for equal."""
    return msgspec.json.encode(node, order="sorted")


def is_text(value: object) -> bool:
    """Whether JSON can hold the value as a string."""
    return type(value) is str and (value.isascii() or not _SURROGATE.search(value))


def refuse(value: object, keys: Keys) -> Node:
    """Raise UnsupportedValueError for a value whose type cannot be saved."""
    cls = type(value)
    raise UnsupportedValueError(
        f"Cannot save {name_of(keys)!r}: {cls.__module__}.{cls.__qualname__} is not a supported type here. "
        "Convert it to a plain value, or teach it to zckpt with zckpt.register_type; "
        "for a piece of a sharded tensor, with zckpt.register_shard."
    )


def by_label(value: object, keys: Keys, other: Callable[[Any, Keys], Node] | None = None) -> Node:
    """The node of a dataclass, Enum or other value that needs no registration. Refuses all others.

    `other` is as for `encode`. Without it, the value can hold no tensors.
    """
    labelled = classes.labelled(value)
    if labelled is None:
        return refuse(value, keys)
    if other is None or classes.kind_of(type(value)) == OMEGACONF:
        other = by_label
    return encode(labelled, keys, other)


def encode(value: Any, keys: Keys = (), other: Callable[[Any, Keys], Node] = by_label, depth: int = 0) -> Node:
    """The node of a value. `other` gets whatever is not a plain value, with the keys that lead to it."""
    cls = type(value)
    if max(depth, len(keys)) >= MAX_DEPTH:
        raise UnsupportedValueError(
            f"Cannot save {name_of(keys[:8])!r}...: it contains itself, or nests deeper than the limit of "
            f"{MAX_DEPTH}. Flatten it."
        )
    if value is None or cls is bool or is_text(value):
        return value
    if cls is int:
        return value if abs(value) <= MAX_INTEGER else {TAG: "int", "value": hex(value)}
    if cls is float:
        return _encode_float(value)
    depth += 1
    if cls in _MAPPING_TAGS:
        return _encode_mapping(value, keys, other, depth)
    if cls is list or cls is tuple:
        items = [encode(item, (*keys, position), other, depth) for position, item in enumerate(value)]
        return items if cls is list else {TAG: "tuple", "value": items}
    if cls is set or cls is frozenset:
        # Sorted, because ranks compare nodes and each process orders a set of strings its own way.
        items = sorted((encode(item, keys, by_label, depth) for item in value), key=msgspec.json.encode)
        return {TAG: cls.__name__, "value": items}
    if cls in (bytes, bytearray, str):
        data = value.encode(errors="surrogatepass") if cls is str else value
        return {TAG: cls.__name__, "value": base64.b64encode(data).decode()}
    if cls is complex:
        return {TAG: "complex", "value": [_encode_float(value.real), _encode_float(value.imag)]}
    if isinstance(value, np.generic) and value.dtype.name in ITEMSIZE:
        return {TAG: "scalar", "dtype": value.dtype.name, "value": np.asarray(value).tobytes().hex()}
    if registration := registration_of(value):
        try:
            value = Opaque(registration.name, registration.encode(value))
        except Exception as error:
            raise UnsupportedValueError(f"Cannot save {name_of(keys)!r} as {registration.name}: {error}") from error
    if type(value) is Opaque:
        return {TAG: "object", "type": value.type, "value": encode(value.value, keys, other, depth)}
    return other(value, keys)


def _encode_float(value: float) -> Node:
    if math.isfinite(value) and (value != 0 or math.copysign(1, value) > 0):
        return value
    bits = struct.pack(">d", value).hex()
    return {TAG: "float", "value": _NAMED_FLOATS.get(bits, bits)}


def _encode_mapping(value: Any, keys: Keys, other: Callable[[Any, Keys], Node], depth: int) -> Node:
    head: dict[str, Node] = {TAG: _MAPPING_TAGS[type(value)]}
    if type(value) is defaultdict:
        if value.default_factory not in _FACTORIES.values():
            raise UnsupportedValueError(
                f"Cannot save {name_of(keys)!r}: its default_factory is code. Convert it with dict()."
            )
        head["factory"] = getattr(value.default_factory, "__name__", None)
    if type(value) is OrderedDict and (metadata := getattr(value, "_metadata", None)) is not None:
        head["metadata"] = encode(metadata, (*keys, "_metadata"), refuse, depth)
    items = [(key, encode(item, (*keys, key), other, depth)) for key, item in value.items()]
    return with_entries(head, items, keys)


def with_entries(like: Node, items: Iterable[tuple[Hashable, Node]], keys: Keys = ()) -> Node:
    """A mapping node of the same type as `like`, with these entries."""
    found = dict(items)
    head = like if TAG in like else {TAG: "dict"}
    if head[TAG] == "dict" and CLASS not in head and TAG not in found and all(map(is_text, found)):
        return found
    return head | {"value": [[encode(key, keys), item] for key, item in found.items()]}


def with_class(mapping: Node, name: str) -> Node:
    """A mapping node, labelled with the class of the object whose state it is."""
    head = mapping if TAG in mapping else {TAG: "dict"}
    return with_entries(head | {CLASS: name}, (entries(mapping) or {}).items())


def class_of(node: Node) -> str | None:
    """The label that `with_class` gave a mapping node, if any."""
    label = node.get(CLASS) if tag_of(node) in MAPPINGS else None
    return label if isinstance(label, str) else None


def entries(node: Node) -> dict[Hashable, Node] | None:
    """The keys and child nodes of a mapping node; None for any other node."""
    if type(node) is not dict:
        return None
    if TAG not in node:
        return node
    if node[TAG] not in MAPPINGS:
        return None
    return {key if type(key) is str else _KEY_DECODER.decode(key): item for key, item in node["value"]}


def has_fields(node: Node) -> bool:
    """Whether a node is a dataclass, a config or the like: an object with a label, whose value is a mapping."""
    return tag_of(node) == "object" and parse_label(node["type"]) is not None and entries(node["value"]) is not None


def elements(node: Node) -> list[Node] | None:
    """The child nodes of a list or tuple node; None for any other node."""
    found = node["value"] if tag_of(node) == "tuple" else node
    return found if type(found) is list else None


def references(node: Node) -> Iterable[Node]:
    """The tensor and per-rank nodes inside a node."""
    stack = [node]
    while stack:
        node = stack.pop()
        if (tag := tag_of(node)) in ("tensor", "per_rank"):
            yield node
        elif tag is not None:
            stack.append(node["value"])  # its other fields hold no references, and unknown ones are to be ignored
        elif type(node) is dict:
            stack.extend(reversed(node.values()))
        elif type(node) is list:
            stack.extend(reversed(node))


class Decoder:
    """Turns nodes into values. Subclasses say what tensors, per-rank values and objects become.

    A malformed node raises ValueError, TypeError or KeyError.
    """

    def tensor(self, name: str) -> Any:
        raise ValueError(f"the tensor {name!r} is not allowed in this place")

    def per_rank(self, name: str, world_size: int) -> Any:
        raise ValueError(f"the per-rank value {name!r} is not allowed in this place")

    def object(self, name: str, value: Any) -> Any:
        return Opaque(name, value)

    def key(self, node: Node, depth: int) -> Any:
        return _KEY_DECODER.decode(node, depth)

    def decode(self, node: Node, depth: int = 0) -> Any:
        if depth >= MAX_NESTING:
            raise ValueError(f"values nest deeper than the limit of {MAX_NESTING}")
        depth += 1
        if type(node) is list:
            return [self.decode(item, depth) for item in node]
        if type(node) is not dict:
            return node
        if TAG not in node:
            return {key: self.decode(item, depth) for key, item in node.items()}
        tag = _field(node, TAG, str)
        if tag == "tensor":
            return self.tensor(_field(node, "name", str))
        if tag == "per_rank":
            return self.per_rank(_field(node, "name", str), _field(node, "world_size", int))
        if tag == "object":
            return self.object(_field(node, "type", str), self.decode(node["value"], depth))
        if tag in MAPPINGS:
            return self._mapping(node, depth)
        if tag in _COLLECTIONS:
            child = self.decode if tag == "tuple" else self.key
            return _COLLECTIONS[tag](child(item, depth) for item in _field(node, "value", list))
        if tag == "complex":
            real, imaginary = (self.decode(part, depth) for part in _field(node, "value", list))
            return complex(float.__float__(real), float.__float__(imaginary))
        return _decode_text(tag, _field(node, "value", str), node)

    def _mapping(self, node: Node, depth: int) -> Any:
        mapping = empty_mapping(node, depth)
        pairs = _field(node, "value", list)
        for pair in pairs:
            key, item = list.copy(pair)
            mapping[self.key(key, depth)] = self.decode(item, depth)
        if len(mapping) != len(pairs):
            raise ValueError("a mapping has the same key twice")
        return mapping


class _KeyDecoder(Decoder):
    """Keys and set members must be hashable, so registered objects are built even where others stay opaque."""

    def object(self, name: str, value: Any) -> Any:
        if name not in BY_NAME:
            return Opaque(name, value)
        try:
            built = BY_NAME[name].decode(value)
            hash(built)
        except Exception as error:
            if is_built_in(name):
                raise ValueError(f"a key is not a {name}: {error}") from error
            # The fault may well lie in this process, so the checkpoint must not be taken for damaged.
            raise CheckpointError(f"Cannot rebuild a {name} as a key: {error!r:.200}. Check its decode.") from error
        return built


_KEY_DECODER = _KeyDecoder()


def empty_mapping(node: Node, depth: int = 0) -> dict[Any, Any]:
    """An empty mapping of the type that a mapping node names."""
    tag = node.get(TAG, "dict")
    if tag == "default_dict":
        if node.get("factory", "") not in list(_FACTORIES):
            raise ValueError("the field 'factory' of a default_dict is missing, or is not one that the format has")
        return defaultdict(_FACTORIES[node["factory"]])
    mapping = MAPPINGS[tag]()
    if tag == "ordered_dict" and "metadata" in node:
        vars(mapping)["_metadata"] = Decoder().decode(node["metadata"], depth)
    return mapping


def _field(node: Node, name: str, cls: type) -> Any:
    if type(node.get(name)) is not cls:
        raise ValueError(f"the field {name!r} of a tagged value is missing or not of type {cls.__name__}")
    return node[name]


def _decode_text(tag: str, text: str, node: Node) -> Any:
    if tag == "int" and re.fullmatch("-?0x[0-9a-f]+", text):
        return int(text, 16)
    if tag == "float" and text in _NAMED_FLOATS.values():
        return float(text)
    if tag == "float" and re.fullmatch("[0-9a-f]{16}", text):
        return struct.unpack(">d", bytes.fromhex(text))[0]
    if tag == "scalar" and node.get("dtype") == FLOAT4_PAIRS:
        raise ValueError(f"a scalar cannot have the dtype {FLOAT4_PAIRS}")
    if tag == "scalar" and re.fullmatch(f"[0-9a-f]{{{2 * ITEMSIZE[_field(node, 'dtype', str)]}}}", text):
        return np.frombuffer(bytes.fromhex(text), numpy_dtype(node["dtype"]))[0]
    if tag in ("bytes", "bytearray", "str"):
        data = base64.b64decode(text, validate=True)
        return data.decode(errors="surrogatepass") if tag == "str" else data if tag == "bytes" else bytearray(data)
    raise ValueError(f"{text[:40]!r} with the tag {tag[:40]!r} is not a value")
