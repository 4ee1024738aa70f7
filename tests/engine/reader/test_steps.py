"""`zckpt.open` with a run's directory and a step."""

import shutil

import numpy as np
import pytest

import zckpt
from tests.support.web import Answer, WebServer
from zckpt.engine.run.steps.directory import Run


def save_steps(directory, steps, **options):
    with zckpt.CheckpointManager(directory, keep=None, **options) as manager:
        for step in steps:
            manager.save(step, {"w": np.full(2, step)})


@pytest.fixture
def run(tmp_path):
    save_steps(tmp_path / "run", [0, 9, 10])
    (tmp_path / "run/step_00000011").mkdir()
    return tmp_path / "run"


@pytest.mark.parametrize(("step", "expected"), [(0, 0), (np.int64(9), 9), ("latest", 10)])
def test_a_step_opens_by_its_number_or_as_the_latest_that_is_committed(run, step, expected):
    ckpt = zckpt.open(run, step=step)
    assert ckpt.step == ckpt["w"][0] == expected


def test_a_step_opens_in_an_object_store(s3):
    url = s3.new_url()
    save_steps(url, [1, 2], storage_options=s3.options)
    assert [zckpt.open(url, step=step, storage_options=s3.options)["w"][0] for step in (1, "latest")] == [1, 2]


@pytest.mark.parametrize("steps", [[9], [9, 10]])
@pytest.mark.parametrize("with_its_folder", [False, True])
def test_a_step_opens_in_a_zip_of_the_run(tmp_path, steps, with_its_folder):
    save_steps(tmp_path / "run", steps)
    inside = (tmp_path, "run") if with_its_folder else (tmp_path / "run", ".")
    archive = shutil.make_archive(tmp_path / "all", "zip", *inside)
    with WebServer(tmp_path) as server:
        for path in (archive, f"{server.url}/all.zip"):
            assert [zckpt.open(path, step=step)["w"][0] for step in (9, "latest")] == [9, steps[-1]]
    with pytest.raises(zckpt.CheckpointNotFoundError, match=r"no step 5. Pass one of \[9"):
        zckpt.open(archive, step=5)


@pytest.mark.parametrize("index", [Answer(404), Answer(403), Answer(200, {"Content-Type": "text/html"}, b"<html>")])
def test_on_a_web_server_a_step_opens_by_its_number_alone(run, index):
    with WebServer(run.parent) as server:
        server.rule = lambda request: index if request.path.strip("/") == "run" else server.plain(request)
        assert zckpt.open(f"{server.url}/run/?key=1", step=9)["w"][0] == 9
        assert {request.query for request in server.requests} == {"key=1"}
        for step in (5, "latest"):
            with pytest.raises(zckpt.CheckpointNotFoundError, match="cannot be listed, so pass the number"):
                zckpt.open(f"{server.url}/run", step=step)


def test_a_step_that_is_not_there_is_an_error_that_names_the_others(run):
    with pytest.raises(zckpt.CheckpointNotFoundError, match=r"no step 5. Pass one of \[0, 9, 10\]"):
        zckpt.open(run, step=5)
    with pytest.raises(zckpt.CheckpointNotFoundError, match="run's directory"):
        zckpt.open(run)
    for path in (run / "step_00000009", run / "nothing"):
        with pytest.raises(zckpt.CheckpointNotFoundError, match="has no steps"):
            zckpt.open(path, step="latest")
    assert not (run / "nothing").exists()


@pytest.mark.parametrize("step", [-1, True, 9.0, "9", "newest"])
def test_what_is_no_step_is_refused(run, step):
    with pytest.raises(ValueError, match="or 'latest'"):
        zckpt.open(run, step=step)


def test_an_older_step_never_stands_in_for_a_damaged_latest(run):
    (run / "step_00000010/manifest.json").write_text("{}")
    with pytest.raises(zckpt.CorruptCheckpointError, match="step_00000010"):
        zckpt.open(run, step="latest")


def test_the_latest_is_found_again_if_rotation_takes_it_after_the_listing(run, monkeypatch):
    real_steps = Run.steps

    def steps_then_rotate(self):
        steps = real_steps(self)
        if steps[-1] == 10:
            zckpt.save(run / "step_00000012", {}, step=12)
            shutil.rmtree(run / "step_00000010")
        return steps

    monkeypatch.setattr(Run, "steps", steps_then_rotate)
    assert zckpt.open(run, step="latest").step == 12
