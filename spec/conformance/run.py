"""Check an implementation of the zckpt format: `python run.py -- COMMAND...`. README.md defines the protocol.

This file needs only the standard library.
"""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
GOLDEN = HERE / "golden"
FEATURES = {"compression", "values", "owners", "verify"}
#: Checks that need this are only for an implementation that says it knows the members of version 1.1.
NEWER = "1.1"
#: The same for each of these, which an implementation must list among the `required_features` that it knows.
OPTIONAL = {"float4_e2m1fn_x2"}
#: The same for an implementation that says it checks the rules for writers.
STRICT = "strict"


@dataclass
class Check:
    label: str
    request: dict
    #: Any one of these answers passes.
    answers: list
    features: set


def reseal(path, *, parts):
    """Make an edited manifest match its digest again; with `parts`, first make it match the index parts."""
    data = (path / "manifest.json").read_bytes()

    def describe_part(match):
        part = (path / "index" / f"{int(match[1]):05d}.json").read_bytes()
        return b'"rank":%s,"size":%d,"sha256":"%s"' % (match[1], len(part), hashlib.sha256(part).hexdigest().encode())

    if parts:
        data = re.sub(rb'"rank":(\d+),"size":\d+,"sha256":"\w+"', describe_part, data)
    (path / "manifest.json").write_bytes(data[:20] + hashlib.sha256(data[84:]).hexdigest().encode() + data[84:])


def apply_edit(edit, path):
    file = path / edit["file"]
    if edit.get("remove"):
        shutil.rmtree(file) if file.is_dir() else file.unlink()
        return
    if "write" in edit:
        data = edit["write"].encode()
    elif "hex" in edit:
        data = bytes.fromhex(edit["hex"])
    else:
        data = (path / edit.get("from", edit["file"])).read_bytes()
    data += edit.get("append", "").encode()
    if "find" in edit:
        if edit["find"].encode() not in data:
            raise ValueError(f"{file} does not contain {edit['find']!r}")
        data = data.replace(edit["find"].encode(), edit["put"].encode())
    if "flip" in edit:
        data = bytearray(data)
        data[edit["flip"]] ^= 1
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data[: edit.get("truncate")])


def derive(case, path):
    """Make an edited copy of a golden checkpoint."""
    shutil.copytree(GOLDEN / case["base"], path, copy_function=shutil.copyfile)
    for edit in case["edits"]:
        apply_edit(edit, path)
    if case.get("reseal"):
        reseal(path, parts=any(edit["file"].startswith("index/") for edit in case["edits"]))
    return path


def read_json(path):
    return json.loads(path.read_bytes())


def valid_checks(label, path, expected):
    asked = [({"op": "tensor", "name": name}, one) for name, one in expected["tensors"].items()]
    asked += [({"op": "owners", "name": name}, {"owners": one}) for name, one in expected["owners"].items()]
    asked += [({"op": "values"}, expected["values"])] if "values" in expected else []
    for request, answer in [*asked, ({"op": "verify"}, {"ok": True})]:
        yield Check(label, request | {"path": str(path)}, [answer], {request["op"], *expected["features"]})
    for name, held in expected.get("held", {}).items():
        yield Check(label, {"op": "held", "name": name, "path": str(path)}, [{"held": held}], {NEWER})


def expected_of(case):
    """The answers of an edited checkpoint: those of its base, but for the entries of the state that the case gives."""
    expected = read_json(GOLDEN / f"{case['base']}.json")
    for pair in expected["values"]["state"][1]:
        if isinstance(pair[0], str):
            pair[1] = case.get("state", {}).get(pair[0], pair[1])
    return expected


def strict_check(label, path, rules):
    return Check(label, {"op": "strict", "path": str(path)}, [{"rules": rules}], {STRICT})


def invalid_checks(label, path, case):
    answers = [{"error": kind} for kind in case["errors"]]
    features = {*expected_of(case)["features"], *case.get("needs", [])}
    # Without an edit the checkpoint is sound, and the request is at fault.
    for op in dict.fromkeys([case["op"], "verify"] if case["edits"] else [case["op"]]):
        request = {"op": op, "path": str(path)} | ({} if op in ("values", "verify") else {"name": case["name"]})
        yield Check(label, request, answers, {op, *features})


def broken_writer_checks(label, path, case):
    """A reader may refuse such a checkpoint, but if it reads it, then rightly."""
    yield strict_check(label, path, [case["rule"]])
    for check in valid_checks(label, path, expected_of(case)):
        if check.request["op"] in ("tensor", "values"):
            check.answers.append({"error": "corrupt"})
            check.features.update(case.get("needs", []))
            yield check


def all_checks(scratch, only=""):
    """The checks whose labels contain `only`. Their edited checkpoints are made below `scratch`."""
    for file in sorted(GOLDEN.glob("*.json")):
        label = f"golden/{file.stem}"
        if only in label:
            yield from valid_checks(label, GOLDEN / file.stem, read_json(file))
            yield strict_check(label, GOLDEN / file.stem, [])
    for label, path, case in _edited("tolerated", scratch, only):
        yield from valid_checks(label, path, expected_of(case))
    for label, path, case in _edited("invalid", scratch, only):
        yield from invalid_checks(label, path, case)
    for label, path, case in _edited("broken-writers", scratch, only):
        yield from broken_writer_checks(label, path, case)


def _edited(group, scratch, only):
    for name, case in read_json(HERE / f"{group}.json").items():
        label = f"{group}/{name}"
        if only in label:
            yield label, derive(case, scratch / group / name), case


def lacking_features(hello):
    """What an implementation lacks, by its answer to "features". Checks that need any of it are skipped."""
    lacking = {*hello["unsupported"], *OPTIONAL.difference(hello.get("required_features", ()))}
    if hello.get("version", "1.0") == "1.0":
        lacking.add(NEWER)
    if not hello.get(STRICT):
        lacking.add(STRICT)
    return lacking


def converse(command, requests, timeout):
    """One answer for each request. A process that dies or hangs fails its request, and a new one gets the rest."""
    answers = []
    while len(answers) < len(requests):
        lines = "".join(f"{json.dumps(request)}\n" for request in requests[len(answers) :]).encode()
        try:
            done = subprocess.run(command, input=lines, stdout=subprocess.PIPE, timeout=timeout, check=False)
            output, ending = done.stdout, f"the process ended with status {done.returncode}"
        except subprocess.TimeoutExpired as error:
            output, ending = error.stdout or b"", f"no answer within {timeout} s"
        answers += map(_parse, output.split(b"\n")[:-1])
        if len(answers) < len(requests):
            answers.append({"crash": ending})
    return answers[: len(requests)]


def _parse(line):
    try:
        answer = json.loads(line)
    except ValueError:
        answer = None
    return answer if isinstance(answer, dict) else {"crash": f"not a JSON object: {line[:80]!r}"}


def _comparable(form):
    """As text, so that 1, 1.0 and true differ; with the members of sets in order."""
    if not isinstance(form, list):
        return json.dumps(form)
    if len(form) == 2 and form[0] in ("set", "frozenset") and isinstance(form[1], list):
        return f"{form[0]}{sorted(map(_comparable, form[1]))}"
    return f"[{','.join(map(_comparable, form))}]"


def fault(check, answer):
    """Why the answer fails, or None. Members that were not asked for, such as a message, do not count."""
    for wanted in check.answers:
        if all(key in answer and _comparable(answer[key]) == _comparable(value) for key, value in wanted.items()):
            return None
    return f"expected {' or '.join(json.dumps(one)[:300] for one in check.answers)}, got {json.dumps(answer)[:300]}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the edited checkpoints in this new folder")
    parser.add_argument("--timeout", type=float, default=240, help="seconds that one process may run")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args(arguments)
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists. Name a new folder.")
    if not shutil.which(options.command[0]):
        parser.error(f"{options.command[0]} is not a program. Check its path.")
    (hello,) = converse(options.command, [{"op": "features"}], options.timeout)
    unsupported = hello.get("unsupported")
    if not isinstance(unsupported, list) or not set(map(str, unsupported)) <= FEATURES:
        parser.error(f'the answer to "features" must list some of {sorted(FEATURES)} as "unsupported", and is {hello}')
    lacking = lacking_features(hello)
    with tempfile.TemporaryDirectory() as scratch:
        chosen = list(all_checks((options.keep or Path(scratch)).resolve(), options.only))
        checks = [one for one in chosen if one.features.isdisjoint(lacking)]
        answers = converse(options.command, [one.request for one in checks], options.timeout)
    failed = 0
    for check, answer in zip(checks, answers, strict=True):
        if why := fault(check, answer):
            failed += 1
            print(f"FAIL {check.label}: {check.request['op']} {check.request.get('name', '')!a:.80}: {why}")
    print(f"{len(checks) - failed} passed, {failed} failed, {len(chosen) - len(checks)} skipped")
    return int(failed > 0 or not checks)


if __name__ == "__main__":
    sys.exit(main())
