"""The suite notices bugs. Each is planted in the source of the reference reader, and must fail the cases named here."""

import sys
import types
from pathlib import Path

import pytest

import spec
from spec import reader, verifier
from spec.conformance import reader_adapter, run

PARSE = "parse_constant=int)"
#: By name: the module, its right text, the wrong text, and the cases that notice.
BUGS = {
    "runs cycle through their ranks instead of repeating each": (
        reader,
        "(at // repeat)",
        "(at % count)",
        ["golden/runs"],
    ),
    "files that are too long are accepted": (
        verifier,
        "st_size == stops[-1]",
        "st_size >= stops[-1]",
        ["invalid/chunk-too-long", "invalid/pack-too-long"],
    ),
    "the sizes in a Blosc header are not checked": (
        reader,
        'struct.unpack_from("<4xI4xI", frame) == (raw, len(frame))',
        "True",
        ["invalid/frame-shorter-than-its-entry", "invalid/frame-inflates-to-more"],
    ),
    "depths from 65 to 127 are refused": (
        verifier,
        "depth < MAX_NESTING",
        "depth <= 64",
        ["tolerated/depth-127", "tolerated/depth-127-in-a-part"],
    ),
    "the depth 128 is accepted": (
        verifier,
        "depth < MAX_NESTING",
        "depth <= MAX_NESTING",
        ["invalid/depth-128", "invalid/depth-128-in-a-part"],
    ),
    "depth goes on in a part": (verifier, "own[name], 0,", "own[name], 1,", ["tolerated/depth-127-in-a-part"]),
    "1 and 1.0 are different keys": (
        verifier,
        "return int(value)",
        "return kind, int(value)",
        ["invalid/keys-integer-and-float", "invalid/keys-equal-tuples"],
    ),
    "a NaN is the same key as a NaN": (
        verifier,
        'return struct.unpack(">d", bytes.fromhex(value))[0]',
        "return value",
        ["tolerated/keys-two-nans", "invalid/keys-zero-and-negative-zero"],
    ),
    "the first of two members wins": (
        reader,
        PARSE,
        "object_pairs_hook=lambda pairs: dict(pairs) | dict(reversed(pairs)), " + PARSE,
        ["broken-writers/duplicate-member", "broken-writers/duplicate-member-in-a-part"],
    ),
    "an unknown name is corrupt": (
        reader,
        'manifest.json.", "not_found")',
        'manifest.json.", "corrupt")',
        ["invalid/name-unknown"],
    ),
    "a large plain integer is rounded": (
        reader,
        PARSE,
        "parse_int=lambda text: int(float(text)), " + PARSE,
        ["broken-writers/plain-large-integer"],
    ),
    "a rank without a value has null": (verifier, 'else ["absent"]', "else None", ["golden/absent"]),
    "objects are not looked into": (
        verifier,
        "if name in OBJECT_KINDS",
        "if False",
        ["invalid/object-cannot-be-decoded", "invalid/object-in-a-part-cannot-be-decoded"],
    ),
}


def plant(monkeypatch, target, right, wrong):
    """Have the adapter use new modules, made from the reference reader's source with one change."""
    for module in (reader, verifier):
        source = Path(module.__file__).read_text()
        if module is target:
            assert source.count(right) == 1
            source = source.replace(right, wrong)
        changed, name = types.ModuleType(module.__name__), module.__name__.removeprefix("spec.")
        monkeypatch.setitem(sys.modules, module.__name__, changed)
        monkeypatch.setattr(spec, name, changed)
        monkeypatch.setattr(reader_adapter, name, changed)
        exec(compile(source, module.__file__, "exec"), vars(changed))


def answer(request):
    try:
        return reader_adapter.answer(**request)
    except ValueError as error:  # The runner would see the process die.
        return {"crash": str(error)}


def failures(checks):
    return {check.label for check in checks if run.fault(check, answer(check.request))}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_fails_its_cases(bug, tmp_path, monkeypatch):
    module, right, wrong, labels = BUGS[bug]
    lacking = run.lacking_features(reader_adapter.answer("features"))
    checks = [
        check
        for number, label in enumerate(labels)
        for check in run.all_checks(tmp_path / str(number), label)
        if check.label == label and check.features.isdisjoint(lacking)
    ]
    assert failures(checks) == set()
    plant(monkeypatch, module, right, wrong)
    assert failures(checks) == set(labels)


def test_a_parser_that_forgets_how_numbers_are_spelled_is_enough_for_tensors(tmp_path, monkeypatch):
    as_javascript = "parse_float=lambda text: int(float(text)) if float(text) % 1 == 0 else float(text), "
    plant(monkeypatch, reader, PARSE, as_javascript + "parse_int=lambda text: int(float(text)), " + PARSE)
    checks = [check for check in run.all_checks(tmp_path) if check.features <= {"tensor", "compression"}]
    assert len(checks) > 200
    assert failures(checks) == set()
