import importlib.util
import json
import re

import pytest
from jsonschema import Draft202012Validator, ValidationError

import zckpt
from spec.conformance import package_adapter, run
from spec.conformance.cases import CASES, training
from tests.spec.schemas import SCHEMAS, validate_checkpoint, validator

INVALID = run.read_json(run.HERE / "invalid.json")


@pytest.mark.parametrize("name", SCHEMAS)
def test_each_schema_is_a_valid_schema(name):
    Draft202012Validator.check_schema(json.loads(SCHEMAS[name]))
    assert json.loads(SCHEMAS[name])["$id"] == name


@pytest.mark.parametrize("name", CASES)
def test_golden_checkpoints_match_the_schemas(name):
    validate_checkpoint(run.GOLDEN / name, closed=not CASES[name].newer_minor)


def test_a_closed_schema_notices_unknown_members():
    with pytest.raises(ValidationError, match="from_the_future"):
        validate_checkpoint(run.GOLDEN / "newer-minor")


@pytest.mark.parametrize(
    "name",
    [
        "newer-major",
        "member-missing",
        "block-size-zero",
        "compression-unknown",
        "root-leaves-the-folder",
        "path-with-dots",
        "dtype-unknown",
        "shape-negative",
        "chunk-edge-zero",
        "entry-file-with-dots",
        "layout-kind-unknown",
        "tag-unknown",
        "scalar-of-float4",
        "tag-value-malformed",
        "order-repeats-an-axis",
        "order-not-an-array",
        "placement-negative",
        "copies-held-empty",
        "copies-world-size-zero",
        "copy-of-no-rank",
    ],
)
def test_the_schemas_refuse_malformed_members(name, tmp_path):
    with pytest.raises(ValidationError):
        validate_checkpoint(run.derive(INVALID[name], tmp_path / name), closed=False)


@pytest.mark.parametrize("node", [[], 1, {"$": "tuple", "value": []}, {"a": [{"$": "tuple"}]}])
def test_the_state_must_be_a_mapping_of_nodes(node):
    assert not validator("common#/$defs/mapping").is_valid(node)


def newer_members(manifest):
    """All that version 1.1 added."""
    hints = {name: (record.get("order"), record.get("placements")) for name, record in manifest["tensors"].items()}
    return hints, re.findall('"class": "(.*?)"', json.dumps(manifest["state"])), manifest.get("rank_copies")


@pytest.mark.parametrize("world_size", sorted({case.world_size for case in CASES.values()}))
def test_the_writer_still_emits_what_schemas_and_goldens_describe(world_size, tmp_path):
    pytest.importorskip("torch")
    from spec.conformance.generate import save_on_rank
    from tests.support.ranks import on_ranks

    cases = {
        name: case
        for name, case in CASES.items()
        if case.world_size == world_size and all(map(importlib.util.find_spec, case.libraries))
    }
    on_ranks(world_size, lambda rank: [save_on_rank(rank, case, tmp_path / name) for name, case in cases.items()])
    for name, case in cases.items():
        path = tmp_path / name
        manifest = validate_checkpoint(path)
        golden = run.read_json(run.GOLDEN / name / "manifest.json")
        if case.version == manifest["format_version"]:
            assert newer_members(manifest) == newer_members(golden)
        # A later torch may give an optimizer more options.
        if not (case.newer_minor or case.live):
            assert json.dumps(manifest["state"]) == json.dumps(golden["state"])
        if case.reshard:
            zckpt.reshard(path, path := tmp_path / "new", world_size=case.reshard[1])
            validate_checkpoint(path)
        assert package_adapter.answer("strict", path)["rules"] == [], name
        for check in run.valid_checks(name, path, run.read_json(run.GOLDEN / f"{name}.json")):
            # Trained weights also depend on the processor.
            if case.state is not training or check.request["op"] in ("owners", "verify"):
                assert run.fault(check, package_adapter.answer(**check.request)) is None, name
