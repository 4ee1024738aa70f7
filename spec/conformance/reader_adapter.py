"""The reference reader, speaking the conformance protocol: `python -m spec.conformance.reader_adapter`."""

import json
import sys

from spec import reader, verifier
from spec.conformance.neutral import tensor_form


def answer(op, path=None, name=None):
    try:
        if op == "features":
            return {"unsupported": ["owners"]}
        if op == "tensor":
            return tensor_form(reader.read(path, name))
        if op == "values":
            return verifier.values(path)
        verifier.verify(path)
    except reader.CheckpointError as error:
        return {"error": error.kind, "message": str(error)}
    return {"ok": True}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)
