import functools

import pytest

from tests.support.places import ENCODINGS
from tests.torch.recovery.jobs import Cluster


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    @functools.cache
    def save(encoding, has_directory):
        return Cluster(tmp_path_factory.mktemp("run"), has_directory).save("abcd", [1, 2], **ENCODINGS[encoding])

    return save


@pytest.fixture
def cluster(saved, tmp_path):
    """Makes a copy of a run that has saved steps 1 and 2 on the nodes a, b, c and d, with one rank on each."""
    return lambda encoding="plain", has_directory=False: saved(encoding, has_directory).copy_to(tmp_path)
