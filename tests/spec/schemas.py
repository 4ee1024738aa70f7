"""The published schemas, as validators."""

import functools
import json

from jsonschema import Draft202012Validator
from referencing import Registry, Resource

from spec.conformance.run import GOLDEN

SPEC = GOLDEN.parents[1]
SCHEMAS = {file.name: file.read_text() for file in (SPEC / "schemas").glob("*.schema.json")}


def _close(member):
    return member | {"additionalProperties": False} if "properties" in member else member


@functools.cache
def _registry(closed):
    hook = _close if closed else None
    return Registry().with_resources(
        (name, Resource.from_contents(json.loads(text, object_hook=hook))) for name, text in SCHEMAS.items()
    )


def _uri(place):
    name, _, pointer = place.partition("#")
    return f"{name}.schema.json#{pointer}"


def definition(place):
    """The schema at a place such as `manifest#/$defs/tensor`."""
    return _registry(False).resolver().lookup(_uri(place)).contents


def validator(place, *, closed=True):
    """Readers ignore unknown members, and so do the schemas. A closed one shows that a writer adds none."""
    return Draft202012Validator({"$ref": _uri(place)}, registry=_registry(closed))


def validate_checkpoint(path, *, closed=True):
    manifest = json.loads((path / "manifest.json").read_bytes())
    validator("manifest", closed=closed).validate(manifest)
    for part in manifest["parts"]:
        file = path / manifest["root"] / "index" / f"{part['rank']:05d}.json"
        validator("part", closed=closed).validate(json.loads(file.read_bytes()))
    return manifest
