import re
import subprocess
import sys

import pytest

from spec.conformance import run

ROOT = run.HERE.parents[1]


def conformance(adapter):
    """The counts of passed and skipped checks. The runner gets no packages but the standard library."""
    command = [sys.executable, "-IS", run.__file__, "--", sys.executable, "-m", f"spec.conformance.{adapter}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return tuple(map(int, re.fullmatch(r"(\d+) passed, 0 failed, (\d+) skipped\n", done.stdout).groups()))


def fake(answer, unsupported=()):
    """An implementation that answers with an expression of `request`."""
    code = f"""
import json, sys
for request in map(json.loads, sys.stdin):
    print(json.dumps({{"unsupported": {list(unsupported)}}} if request["op"] == "features" else {answer}), flush=True)
"""
    return ["--", sys.executable, "-IS", "-c", code]


def test_the_package_conforms():
    passed, skipped = conformance("package_adapter")
    assert passed > 800
    assert not skipped


def test_the_reference_reader_conforms():
    pytest.importorskip("ml_dtypes")
    passed, _ = conformance("reader_adapter")
    assert passed > 500


def test_refusing_everything_does_not_pass(capsys):
    assert run.main(["--only", "golden/example", *fake({"error": "corrupt"})]) == 1
    assert "0 passed, 4 failed, 1 skipped" in capsys.readouterr().out


def test_the_wrong_kind_of_error_fails_and_unsupported_features_are_skipped(capsys):
    assert run.main(["--only", "invalid/unknown-required", *fake({"error": "corrupt"}, ["verify"])]) == 1
    assert "0 passed, 1 failed, 1 skipped" in capsys.readouterr().out


def test_only_an_implementation_of_1_1_must_notice_faults_in_its_members(capsys):
    assert run.main(["--only", "invalid/order-repeats", *fake({"ok": True})]) == 1
    assert "0 passed, 0 failed, 1 skipped" in capsys.readouterr().out


def test_running_no_check_is_a_failure():
    assert run.main(["--only", "golden/zstd", *fake({}, ["compression"])]) == 1


def test_an_unknown_feature_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        run.main(fake({}, ["tensor"]))
    assert "must list some of" in capsys.readouterr().err


def test_a_crash_fails_only_its_own_request():
    command = fake("sys.exit(3) if request['op'] == 'b' else request")[1:]
    answers = run.converse(command, [{"op": op} for op in "abc"], timeout=120)
    assert answers == [{"op": "a"}, {"crash": "the process ended with status 3"}, {"op": "c"}]


def test_a_hang_fails_its_request():
    (answer,) = run.converse(fake("__import__('time').sleep(600)")[1:], [{"op": "a"}], timeout=0.1)
    assert "no answer" in answer["crash"]


@pytest.mark.parametrize(
    ("wanted", "given", "passes"),
    [(["set", ["a", "b"]], ["set", ["b", "a"]], True), (["list", ["a", "b"]], ["list", ["b", "a"]], False)]
    + [(1, other, False) for other in (True, 1.0, "1")],
)
def test_answers_are_compared_exactly_but_for_the_order_of_sets(wanted, given, passes):
    check = run.Check("", {}, [{"state": wanted}], set())
    assert (run.fault(check, {"state": given, "message": ""}) is None) == passes
