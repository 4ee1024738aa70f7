"""`pickled_by_1.0.pickle` was written by the release of format 1.0, with GOLDEN in place of its folder."""

import pickle
from pathlib import Path

import zckpt

GOLDEN = (Path(__file__).parents[1] / "spec/conformance/golden").resolve()


def test_the_pickles_of_an_earlier_release_load():
    data = Path(__file__).with_name("pickled_by_1.0.pickle").read_bytes()
    old = pickle.loads(data.replace(b"GOLDEN", bytes(GOLDEN)))
    new = zckpt.open(GOLDEN / "per-rank")
    name = next(iter(new))
    for array in (old["checkpoint"][name], old["array"], old["zarr"][name]):
        assert array[...].tolist() == new[name][...].tolist()
    assert repr(old["state"]) == repr(new.state)
    assert (old["regions"], old["wrapper"], old["report"].ok) == (new.regions(name), zckpt.PerRank(1), True)
