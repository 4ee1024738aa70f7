"""Steps on the nodes' own disks, between torchtitan's."""

import shutil

import zckpt
from tests.integrations.torchtitan.test_manager import WITHOUT_LOADER, names, since, without_loader

OPTIONS = {"interval": 3, "local_every": 1, "async_mode": "async"}


def test_a_run_loses_a_node_and_resumes_from_its_newest_step(train, unbroken, tmp_path):
    train(2, tmp_path, nodes="ab", stop_after=5, **OPTIONS)
    assert names(tmp_path) == ["step-3"]
    shutil.rmtree(tmp_path / "a")
    shutil.copytree(tmp_path / "b", tmp_path / "c")

    (states,), _ = train(1, tmp_path, nodes="c", seed=2, trains=False, **OPTIONS, **WITHOUT_LOADER)
    assert without_loader(states[5]) == without_loader(unbroken[1][0][5])

    states, _ = train(2, tmp_path, nodes="ba", seed=2, stop_after=6, **OPTIONS)
    assert states == [{step: own[step] for step in (5, 6)} for own in unbroken[1]]

    states, warnings = train(2, tmp_path, nodes="ba", seed=3, **OPTIONS)  # step 6 is torchtitan's
    assert states == since(6, unbroken[1])
    assert not warnings


def test_local_steps_that_are_not_whole_are_never_passed_over_silently(launch, train, unbroken, tmp_path):
    train(2, tmp_path, nodes="ab", stop_after=5, **OPTIONS)
    for chunk in tmp_path.glob("[ab]/step_*/arrays/model/norm.weight/c.*"):
        chunk.unlink()

    (tmp_path / "checkpoint").rename(tmp_path / "away")
    for outcome in launch(2, "run", tmp_path, nodes="ab", **OPTIONS):
        assert outcome.kind is zckpt.CorruptCheckpointError
    (tmp_path / "away").rename(tmp_path / "checkpoint")

    states, warnings = train(2, tmp_path, nodes="ab", seed=2, **OPTIONS)
    assert states == since(3, unbroken[1])
    assert any("goes on from step 3, and will remove step 5" in text for text in warnings)
