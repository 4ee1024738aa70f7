"""The specification's examples and tables agree with the schemas, the golden checkpoints and the package."""

import hashlib
import json
import re
import socket
from pathlib import Path

import msgspec
import pytest
import xxhash

from spec.conformance.cases import CASES
from spec.conformance.run import GOLDEN
from tests.spec.schemas import SPEC, definition, validator
from zckpt.format import index, labels, layouts, limits, manifest, object_types, rank_copies, registry
from zckpt.format.compression import zarr_codec
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.names import array_paths
from zckpt.format.ranks import RankList
from zckpt.format.values import Decoder
from zckpt.storage import base
from zckpt.storage.local import attempts

PAGES = {page: page.read_text() for page in sorted(SPEC.rglob("*.md"))}
TEXT = "\n".join(PAGES.values())
EXAMPLES = re.findall(r"^(.*)\n```(json|hex)\n((?s:.*?))\n```", TEXT, re.MULTILINE)
STRUCTS = {
    "manifest": manifest.Manifest,
    "manifest#/$defs/tensor": manifest.TensorInfo,
    "manifest#/$defs/part": manifest.PartInfo,
    "manifest#/$defs/mesh": layouts.MeshLayout,
    "manifest#/$defs/boxes": layouts.BoxLayout,
    "manifest#/$defs/box": layouts.OwnedBox,
    "manifest#/$defs/flat": layouts.FlatLayout,
    "manifest#/$defs/range": layouts.OwnedSpan,
    "manifest#/$defs/copies": rank_copies.RankCopies,
    "manifest#/$defs/held": rank_copies.Held,
    "part": index.Part,
    "part#/$defs/entry": index.Entry,
}


def table(label):
    """The rows of the table under the comment `label`."""
    lines = TEXT.split(f"<!-- {label} -->\n")[1].split("\n\n")[0].strip().splitlines()[2:]
    assert lines
    return [[cell.strip().strip("`") for cell in line.strip("|").split("|")] for line in lines]


def limit(name):
    return int({row[0]: row[1] for row in table("table: limits")}[name].replace(",", ""))


@pytest.mark.parametrize(("comment", "language", "text"), EXAMPLES, ids=[example[0][5:-4] for example in EXAMPLES])
def test_every_example_is_valid(comment, language, text):
    match = re.fullmatch(r"<!-- (schema|file|codec): (\S+) -->", comment)
    assert match, "a comment above each example must say how to check it"
    kind, place = match.groups()
    if kind == "file":
        data = (GOLDEN / place).read_bytes()
        assert data == bytes.fromhex(text) if language == "hex" else data.decode().removesuffix("\n") == text
    elif kind == "codec":
        assert json.loads(text) == zarr_codec(place, 4)
    else:
        validator(place).validate(json.loads(text))
        if place.endswith("layout"):
            layouts.check_layout(msgspec.json.decode(text, type=layouts.Layout), world_size=6)
        if place.endswith("node") and not re.search('"(tensor|per_rank)"', text):
            Decoder().decode(json.loads(text))


@pytest.mark.parametrize("place", STRUCTS)
def test_text_schema_and_parser_have_the_same_members(place):
    stated = {name: presence for name, _, presence, _ in table(f"members: {place}")}
    schema = definition(place)
    assert stated == {name: "REQUIRED" if name in schema["required"] else "OPTIONAL" for name in schema["properties"]}
    parsed = {one.name: "REQUIRED" if one.required else "OPTIONAL" for one in msgspec.structs.fields(STRUCTS[place])}
    assert parsed == {name: presence for name, presence in stated.items() if name not in ("kind", "manifest_sha256")}


def test_the_limits_are_the_packages():
    stated = {row[0]: limit(row[0]) for row in table("table: limits")}
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper() and name != "MAX_DEPTH"}


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("common#/$defs/size/maximum", "MAX_INTEGER"),
        ("common#/$defs/shape/maxItems", "MAX_AXES"),
        ("common#/$defs/path/maxLength", "MAX_KEY_BYTES"),
        ("manifest#/properties/world_size/maximum", "MAX_RANKS"),
        ("manifest#/properties/tensors/maxProperties", "MAX_TENSORS"),
        ("manifest#/properties/block_size/minimum", "MIN_BLOCK_BYTES"),
        ("manifest#/properties/block_size/maximum", "MAX_BLOCK_BYTES"),
        ("manifest#/$defs/part/properties/size/maximum", "MAX_PART_BYTES"),
    ],
)
def test_the_schemas_have_the_stated_limits(place, name):
    assert definition(place) == limit(name)


def test_the_limits_leave_the_stated_room_above_a_large_job():
    ranks, tensors, name = 16_384, 100_000, "n" * 100
    path = f"arrays/{name}"
    info = manifest.TensorInfo("bfloat16", (ranks * 64, 8192), path, (64, 8192), 99, 99, "torch")
    per_tensor = len(msgspec.json.encode([{name: info}, {name: {"$": "tensor", "name": name}}]))
    per_rank = len(msgspec.json.encode(manifest.PartInfo(ranks, limits.MAX_PART_BYTES, "0" * 64)))
    assert tensors * per_tensor + ranks * per_rank < limit("MAX_MANIFEST_BYTES") / 4
    entry = index.Entry((ranks, 0), f"{path}/c.{ranks}.0", 0, info.chunk_bytes, ("0" * 64,) * 4, ("0" * 16,) * 4)
    assert tensors * len(index.encode_part({path: [entry]}, {})) < limit("MAX_PART_BYTES") / 10
    assert ranks < min(limit("MAX_RANKS"), limit("MAX_OWNERS"), limit("MAX_CHUNKS"))
    assert tensors < limit("MAX_TENSORS")


def test_the_dtypes_are_the_same_everywhere():
    assert {name: int(size) for name, size, _ in table("table: dtypes")} == ITEMSIZE
    assert set(definition("common#/$defs/dtype/enum")) == set(ITEMSIZE)
    goldens = [json.loads((GOLDEN / f"{name}.json").read_bytes()) for name in ("dtypes", "float4")]
    assert {tensor["dtype"] for golden in goldens for tensor in golden["tensors"].values()} == set(ITEMSIZE)


def test_the_goldens_hold_every_tag():
    manifests = "".join(file.read_text() for file in GOLDEN.glob("*/manifest.json"))
    assert set(re.findall(r'\{"\$":"(\w+)"', manifests)) == {row[0] for row in table("table: tags")}


def test_the_object_types_are_the_built_in_ones():
    pytest.importorskip("torch")
    import zckpt.torch.runtime  # noqa: F401

    stated = {row[0] for row in table("table: object types")}
    assert stated == set(filter(registry.is_built_in, registry.BY_NAME)) == set(object_types.FORMS)
    assert stated <= set(re.findall('"type":"(.*?)"', (GOLDEN / "values" / "manifest.json").read_text()))


def test_the_text_and_the_goldens_have_every_kind_of_label():
    manifests = "".join(file.read_text() for file in GOLDEN.glob("*/manifest.json"))
    stated = {row[0] for row in table("table: labels")}
    assert stated == {f"python.{kind}" for kind in labels.KINDS} == set(re.findall(r'"type":"([\w.]+):', manifests))


def test_the_sample_digests_are_right():
    assert f"begins with `{hashlib.sha256(bytes(2)).hexdigest()[:16]}`" in TEXT
    assert f"`00 00` is `{xxhash.xxh3_64_hexdigest(bytes(2))}`" in TEXT


def test_the_lock_and_its_heartbeat_are_as_stated(tmp_path):
    assert f"every {base.HEARTBEAT_SECONDS:g} seconds" in TEXT
    assert f"over {base.ABANDONED_SECONDS:g} seconds old" in TEXT
    attempts.Claim(str(tmp_path), "final").release()
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    boot = boot_id.read_text() if boot_id.exists() else ""
    assert (tmp_path / "lock").read_text() == f"{socket.gethostname()} {boot}"


@pytest.mark.parametrize(("keys", "segments"), table("table: escapes"))
def test_keys_are_escaped_as_shown(keys, segments):
    assert array_paths([(key,) for key in json.loads(keys)]) == [f"arrays/{one}" for one in json.loads(segments)]


@pytest.mark.parametrize(("runs", "ranks"), table("table: rank lists"))
def test_rank_lists_expand_as_shown(runs, ranks):
    validator("manifest#/$defs/ranks").validate(json.loads(runs))
    assert list(RankList(json.loads(runs))) == json.loads(ranks)


def test_every_golden_checkpoint_is_described():
    assert {row[0] for row in table("table: goldens")} == set(CASES)
    assert {file.name for file in GOLDEN.iterdir()} == {*CASES, *(f"{name}.json" for name in CASES)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(SPEC)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
