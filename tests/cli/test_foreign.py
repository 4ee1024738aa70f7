import json
from pathlib import Path

import numpy as np
import pytest

import zckpt


@pytest.mark.parametrize(("name", "kind"), [("w.safetensors", "safetensors"), ("w.npz", "npz"), ("folder", "hf")])
def test_info_stats_and_diff_read_other_formats(cli, small, name, kind):
    zckpt.convert("small", name, to=kind)
    assert ["format", f"{kind},", "without", "digests"] in cli("info", name).rows
    assert "chunks" not in cli("info", name, "model/weight").out
    data = cli("info", name, "--json").json
    assert (data["format"], data["id"], data["step"]) == (kind, None, 7)
    assert data["tensors"]["model/weight"]["shape"] == [8, 12]
    assert cli("stats", name, "--json").json["tensors"] == cli("stats", "small", "--json").json["tensors"]
    assert cli("diff", "small", name, "--json").json["equal_by_digest"] == 0
    assert "Leave it out" in cli("info", name, "--world-size", 2, status=2).err

    small["model"]["weight"][3, 4] += 2
    zckpt.save("changed", small, step=7, metadata={"loss": 0.5})
    found = cli("diff", name, "changed", "--json", status=1).json["differences"]
    assert [(one["name"], one["index"]) for one in found] == [("model/weight", [3, 4]), ("model/tied", [3, 4])]


def test_an_entry_that_cannot_be_read_is_named_and_never_called_equal(cli):
    header = json.dumps({"odd": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    for name, data in (("a", b"abc"), ("b", b"xyz")):
        Path(f"{name}.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert "'odd' cannot be read" in cli("stats", "a.safetensors").err
    assert not cli("diff", "a.safetensors", "b.safetensors", "--json", status=1).json["equal"]


def test_stats_tests_the_checksum_of_a_tensor_that_it_reads_in_windows(cli):
    np.savez("w.npz", w=np.zeros(3 << 20, "float32"))
    with open("w.npz", "r+b") as file:
        file.seek(5 << 20)
        file.write(b"\1")
    assert "w.npz" in cli("stats", "w.npz", status=1).err
