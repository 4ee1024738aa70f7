"""Steps on the nodes' own disks. The right answer is the run that saved them, had it gone on."""

import shutil
import warnings

import pytest
import transformers

import zckpt
from tests.integrations.trainer.runs import Watch, assert_same, flip_a_bit, make, steps_in, tiny_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*local_copies")


class Crash(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise InterruptedError


def train(folder, node, *, resume=None, crash_after=None, settings=None, **options):
    """Trainer saves every fourth step, and the nodes get the others. Returns the states by step."""
    model = tiny_model(seed=7 if resume and "lora" not in options.get("setup", "") else 0)
    trainer = make(folder / "out", model=model, **{"save_steps": 4, "max_steps": 10} | options)
    vars(trainer).update(settings or {})
    if node is not None:
        trainer.local_checkpoints, trainer.local_every = folder / node, 1
    watch = Watch(trainer)
    trainer.add_callback(Crash(crash_after))
    try:
        trainer.train(resume_from_checkpoint=resume)
    except InterruptedError:
        assert trainer.state.global_step == crash_after
    return watch.states


@pytest.mark.parametrize("setup", ["fsdp2", "lora"])
def test_a_run_loses_a_node_and_goes_on_bit_for_bit_or_on_the_rest(tmp_path, setup):
    def first(rank):
        train(tmp_path / "run", f"node{rank}", crash_after=7, setup=setup, save_strategy="no")
        return train(tmp_path / "unbroken", None, setup=setup)

    def resume(rank, folder, nodes):
        return train(folder, nodes[rank], resume=True, setup=setup, save_strategy="no")

    unbroken = on_ranks(3, first, timeout=600)[0]
    assert not steps_in(tmp_path / "run/out")
    shutil.rmtree(tmp_path / "run/node0")
    for node in ("node1", "node2"):
        shutil.copytree(tmp_path / "run" / node, tmp_path / "run" / f"{node}-copy")

    for states in on_ranks(3, resume, tmp_path / "run", ["new", "node2", "node1"], timeout=600):
        assert_same(states, {step: unbroken[step] for step in (7, 8, 9, 10)})
    for states in on_ranks(2, resume, tmp_path / "run", ["node1-copy", "node2-copy"], timeout=600):
        assert list(states) == [7, 8, 9, 10]
        assert_same(states[7], unbroken[7])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stock"), None, stock=True)


def since(step, states):
    return {number: state for number, state in states.items() if number >= step}


def spoil(node):
    for chunk in node.glob("step_*/arrays/optim/**/c.*"):
        chunk.unlink()


@pytest.mark.parametrize("last", [3, 7, 8])
def test_the_newest_step_is_resumed_whether_it_is_local_or_trainers(tmp_path, unbroken, last):
    train(tmp_path, "node", crash_after=last)
    assert steps_in(tmp_path / "out") == [step for step in (4, 8) if step <= last]
    assert_same(train(tmp_path, "node", resume=True), since(last, unbroken))


def test_a_local_step_takes_the_place_of_a_damaged_one_of_trainers(tmp_path, unbroken):
    train(tmp_path, "node", crash_after=8)
    flip_a_bit(tmp_path / "out/checkpoint-8")
    with pytest.warns(RuntimeWarning, match="checkpoint-8 is damaged"):
        assert_same(train(tmp_path, "node", resume=True), since(7, unbroken))


def test_without_whole_local_steps_trainers_own_is_resumed_with_a_warning(tmp_path, unbroken):
    train(tmp_path, "node", crash_after=7)
    spoil(tmp_path / "node")
    with pytest.warns(RuntimeWarning, match="goes on from step 4, and will remove step 7"):
        assert_same(train(tmp_path, "node", resume=True), since(4, unbroken))


def test_a_run_whose_only_steps_are_not_whole_does_not_start_afresh(tmp_path):
    train(tmp_path, "node", crash_after=3)
    spoil(tmp_path / "node")
    with pytest.raises(zckpt.CorruptCheckpointError, match="No local step"):
        train(tmp_path, "node", resume=True)


@pytest.mark.parametrize(("resume", "last"), [(None, 2), ("checkpoint-4", 5)])
def test_a_run_that_goes_back_abandons_the_later_local_steps(tmp_path, resume, last):
    options = {"save_steps": 4 if resume else 100}
    train(tmp_path, "node", crash_after=7, **options)
    with pytest.warns(RuntimeWarning, match="will remove step 7"):
        train(tmp_path, "node", resume=resume and str(tmp_path / "out" / resume), crash_after=last, **options)
    assert min(train(tmp_path, "node", resume=True, **options)) == last


def test_the_local_steps_of_another_output_dir_are_refused(tmp_path):
    train(tmp_path / "first", "../node", crash_after=2)
    with pytest.raises(ValueError, match=r"were saved for .*first/out"):
        train(tmp_path / "second", "../node", resume=True)


def test_local_steps_without_a_readable_ledger_are_not_passed_over_silently(tmp_path):
    train(tmp_path, "node", crash_after=7)
    (tmp_path / "node/zckpt-ledger.json").write_text("{")
    with pytest.warns(RuntimeWarning, match="goes on from step 4, without the local steps.*holds step 7"):
        train(tmp_path, "node", resume=True, crash_after=6)
    assert min(train(tmp_path, "node", resume=True)) == 6


def test_a_resume_does_not_skip_the_evaluation_and_the_checkpoint_at_the_end_of_an_epoch(tmp_path, monkeypatch):
    def crash(*args, **kwargs):
        raise MemoryError

    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "max_steps": 12}
    unbroken = train(tmp_path / "unbroken", None, stock=True, **options)
    with monkeypatch.context() as patch:
        patch.setattr(transformers.Trainer, "evaluate", crash)
        with pytest.raises(MemoryError):
            train(tmp_path, "node", **options)
    resumed = train(tmp_path, "node", resume=True, **options)
    assert steps_in(tmp_path / "out") == [10, 12]
    assert_same(resumed, since(9, unbroken))


def test_a_trial_of_a_search_leaves_no_local_steps(tmp_path):
    train(tmp_path, "node", crash_after=2, settings={"hp_search_backend": "optuna"})
    assert not list(tmp_path.glob("node/step_*"))


@pytest.mark.parametrize("last", [4, 6])  # Trainer saves the model of step 4 too
def test_local_steps_have_the_optimizer_and_the_chosen_part_of_the_model(tmp_path, last):
    settings = {"checkpoint_include": ["*lora_*", "*modules_to_save*"], "incremental_checkpoints": True}
    options = {"setup": "lora", "save_only_model": True, "settings": settings}
    unbroken = train(tmp_path / "unbroken", None, **options)
    train(tmp_path, "node", crash_after=last, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*anew")
        assert_same(train(tmp_path, "node", resume=True, **options), since(last, unbroken))


def test_a_set_up_with_trainers_own_checkpoints_refuses_local_ones(tmp_path):
    with pytest.raises(ValueError, match="local_checkpoints"), pytest.warns(RuntimeWarning, match="does not save"):
        train(tmp_path, "node", save_on_each_node=True)
