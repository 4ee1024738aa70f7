"""The reference reader, speaking the conformance protocol: `python -m spec.conformance.reader_adapter`."""

import json
import sys

from spec import reader
from spec.conformance.neutral import tensor_form

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if request["op"] == "features":
            result = {"unsupported": ["compression", "values", "owners", "verify"]}
        else:
            try:
                result = tensor_form(reader.read(request["path"], request["name"]))
            except reader.CheckpointError as error:
                result = {"error": error.kind, "message": str(error)}
        print(json.dumps(result), flush=True)
