import hashlib
import os
import shutil
import signal

import pytest
import torch

import zckpt
from tests.support.ranks import Died

WITHOUT_LOADER = {"exclude_from_loading": ["dataloader"]}


def names(folder):
    return sorted(os.listdir(folder / "checkpoint"))


def since(step, states):
    return [{number: state for number, state in own.items() if number >= step} for own in states]


def without_loader(state):
    return {key: value for key, value in state.items() if key != "dataloader"}


def damage(step):
    chunk = max((one for one in (step / "arrays").rglob("*") if one.is_file()), key=lambda one: one.stat().st_size)
    chunk.write_bytes(bytes(chunk.stat().st_size))


@pytest.fixture
def stopped(finished, tmp_path):
    """A run that has saved steps 2, 4 and 6."""
    shutil.copytree(finished / "checkpoint", tmp_path / "checkpoint", ignore=shutil.ignore_patterns("step-7"))
    return tmp_path


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_a_run_that_is_killed_in_a_save_resumes_bit_for_bit(launch, train, unbroken, tmp_path, mode):
    options = {"async_mode": mode, "keep_latest_k": 2, "last_save_model_only": False}
    assert launch(2, "run", tmp_path, kill_at=4, **options) == [Died(-signal.SIGKILL)] * 2
    assert len(names(tmp_path)) == 2  # step 2, and half of step 4

    states, warnings = train(2, tmp_path, seed=2, **options)

    assert states == since(2, unbroken[1])
    assert not warnings
    assert names(tmp_path) == ["step-6", "step-7"]
    assert zckpt.verify(tmp_path / "checkpoint/step-7").ok


def test_another_number_of_ranks_gets_the_same_state_and_trains_on(train, unbroken, stopped):
    states, _ = train(3, stopped, seed=2, **WITHOUT_LOADER)
    for own in states:
        assert list(own) == [6, 7]
        assert without_loader(own[6]) == without_loader(unbroken[1][0][6])


def test_pipeline_stages_resume_with_their_layers_dealt_out_anew(launch, tmp_path):
    first, second = launch(2, "run_stages", tmp_path, [[0, 2], [1, 3]])
    small, large = launch(2, "run_stages", tmp_path, [[3], [0, 1, 2]])
    assert small | large == first | second


def test_a_loader_that_cannot_resume_on_other_ranks_names_the_remedy(launch, stopped):
    (outcome,) = launch(1, "run", stopped)
    assert "data-parallel degree" in outcome.message
    assert "exclude_from_loading" in outcome.trace


def test_a_damaged_step_is_set_aside_so_that_rotation_spares_the_good_one(train, unbroken, stopped):
    damage(stopped / "checkpoint/step-6")
    states, warnings = train(2, stopped, seed=2, keep_latest_k=3)
    assert states == since(4, unbroken[1])
    assert "step-6 is damaged, so step 4 was restored" in warnings[0]
    assert [name[:14] for name in names(stopped)] == ["step-4", "step-6", "step-6.corrupt", "step-7"]


def test_a_run_whose_steps_are_all_damaged_does_not_start_afresh(launch, stopped):
    damage(stopped / "checkpoint/step-6")
    damage(stopped / "checkpoint/step-4")
    next((stopped / "checkpoint/step-2").glob("manifest*")).unlink()
    for outcome in launch(2, "run", stopped):
        assert outcome.kind is zckpt.CorruptCheckpointError
        assert all(f"step {step}:" in outcome.message for step in (2, 4, 6))
    assert names(stopped) == ["step-2", "step-4", "step-6"]


def test_a_run_that_dcp_began_goes_on_over_its_half_written_step(train, unbroken, tmp_path):
    for step in ("step-2", "step-4"):
        shutil.copytree(unbroken[0] / step, tmp_path / "checkpoint" / step)
    (tmp_path / "checkpoint/step-4/.metadata").unlink()
    states, _ = train(2, tmp_path, seed=2)
    assert [own[2] for own in states] == [own[2] for own in unbroken[1]]
    assert zckpt.verify(tmp_path / "checkpoint/step-4").ok
    assert not list((tmp_path / "checkpoint/step-4").glob("*.distcp"))


def test_the_last_step_is_the_model_in_the_export_dtype_and_starts_another_run(train, finished, unbroken, tmp_path):
    last = finished / "checkpoint/step-7"
    zckpt.load(last, saved := {}, reshard=True)
    assert list(saved) == ["model"]
    assert {one.dtype for one in saved["model"].values()} == {torch.bfloat16}

    states, _ = train(1, tmp_path, seed=2, trains=False, initial_load_path=str(last))

    expected = {name: hashlib.sha256(one.float().numpy()).hexdigest() for name, one in saved["model"].items()}
    assert states[0][0]["model"] == expected


def test_a_hugging_face_export_starts_another_run(train, unbroken, stopped, tmp_path_factory):
    train(2, stopped, last_save_in_hf=True)
    last = stopped / "checkpoint/step-7"
    assert list(last.glob("*.safetensors"))
    options = {"initial_load_path": str(last), "initial_load_in_hf": True}
    states, _ = train(1, tmp_path_factory.mktemp("next"), seed=2, trains=False, **options)
    assert states[0][0]["model"] == unbroken[1][0][7]["model"]


def test_a_torchtitan_without_a_hook_is_refused(launch, tmp_path):
    (outcome,) = launch(1, "run_without", tmp_path, "_find_load_step")
    assert outcome.kind is zckpt.CheckpointError
    assert "has no _find_load_step(folder, max_step)" in outcome.message


def test_trained_weights_cannot_be_left_out(launch, tmp_path):
    (outcome,) = launch(1, "run", tmp_path, exclude=["layers.0.attention"])
    assert "require grad, such as 'layers.0.attention." in outcome.message


@pytest.mark.parametrize(
    "options", [{"exclude": ["layers.0.attention"]}, {"include": ["*norm*", "*feed*", "tok_embeddings", "lm_head"]}]
)
def test_a_part_of_the_model_is_saved_incrementally_and_resumes_with_a_warning(train, tmp_path, options):
    train(1, tmp_path, steps=4, incremental=True, last_save_model_only=False, frozen=["layers.0.attention"], **options)
    step = tmp_path / "checkpoint/step-4"
    saved = list(zckpt.open(step).state["model"])
    assert "norm.weight" in saved
    assert not [name for name in saved if name.startswith("layers.0.attention.")]
    assert (step / "arrays/model/norm.weight/zarr.json").stat().st_nlink == 2

    (states,), warnings = train(1, tmp_path, seed=2, trains=False, frozen=["layers.0.attention"])

    assert "has only a part of the model" in warnings[0]
    for name in saved:
        assert states[4]["model"][name] == hashlib.sha256(zckpt.open(step)[f"model/{name}"][...]).hexdigest()
