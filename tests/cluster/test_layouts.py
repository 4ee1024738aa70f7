"""Real training under every parallel layout: each resumes exactly, and each loads every other's checkpoint."""

from unittest import mock

import pytest

import zckpt
from tests.support.ranks import Raised, alone, on_ranks
from tests.torch.parallel import ANY_SIZE, LAYOUTS, Job
from zckpt.torch.ranks.gloo import GlooCommunicator

pytestmark = pytest.mark.timeout(900)
SILENT = ["fsdp2", "fsdp2_columns", "hsdp", "tp", "tp_uneven", "ddp", "zero", "pipeline", "pipeline_fsdp2"]


def train_and_resume(rank, folder):
    results = {}
    for seed, layout in enumerate([*LAYOUTS, "tp"]):
        job = Job(layout, seed)
        job.step(), job.step()
        with mock.patch.object(GlooCommunicator, "send", autospec=True, side_effect=GlooCommunicator.send) as send:
            saved = zckpt.save(folder / layout, job.state())
        truth = job.truth()
        later = [job.step() for _ in range(3)]  # past the epoch's end and a milestone
        resumed = Job(layout, 99)
        zckpt.load(folder / layout, state := resumed.state())
        resumed.epoch = state["epoch"]
        results[layout] = {
            "truth": truth,
            "later": (later, job.truth()),
            "resumed": ([resumed.step() for _ in range(3)], resumed.truth()),
            "exchanged": saved.bytes_exchanged,
            "sent": sum(call.args[1].nbytes for call in send.call_args_list),
        }
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    return folder, on_ranks(4, train_and_resume, folder, timeout=800)


@pytest.mark.parametrize("layout", [*LAYOUTS, "tp"])
def test_later_steps_are_bit_identical_after_a_resume(runs, layout):
    for results in runs[1]:
        assert results[layout]["resumed"] == results[layout]["later"]
        assert results[layout]["later"][1] != results[layout]["truth"]


@pytest.mark.parametrize("layout", SILENT)
def test_regular_layouts_send_no_tensor_bytes(runs, layout):
    assert [(results[layout]["exchanged"], results[layout]["sent"]) for results in runs[1]] == [(0, 0)] * 4


def test_the_bytes_that_irregular_layouts_send_are_counted(runs):
    assert runs[1][0]["fsdp1"]["exchanged"] == sum(results["fsdp1"]["sent"] for results in runs[1]) > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_saves_the_same_names_and_the_true_values(runs, layout):
    checkpoint = zckpt.open(runs[0] / layout)
    truth = {key: value for key, value in runs[1][0][layout]["truth"].items() if key[1] != "lr"}
    names = {key: f"model/{key}" if isinstance(key, str) else f"optim/state/{key[0]}/{key[1]}" for key in truth}
    assert set(checkpoint) == set(names.values()) == set(zckpt.open(runs[0] / "ddp"))
    for key, name in names.items():
        assert (checkpoint[name].shape, checkpoint[name][...].tobytes()) == truth[key][1:], name
    stored = {path.name for path in (runs[0] / layout / "arrays/model").iterdir()}
    assert "blocks.a.before.weight" in stored
    assert "blocks.a.after.weight" not in stored


def load_each(folder, targets, truths, resave=None):
    """The differences from the truth, for each pair of layouts."""
    wrong = {}
    for target in targets:
        job = Job(target, 50)
        for turn, (source, truth) in enumerate(truths.items()):
            if turn % 2 == 0:  # the others load into the state that the last load left
                job.optim = job.new_optimizer()
            zckpt.load(folder / source, job.weights(), reshard=True)
            wrong[source, target] = job.differences(truth)
        if resave:
            zckpt.save(folder / f"{resave}{target}", job.weights())
        job.step()
    return wrong


def truths_of(runs, layouts):
    return {layout: runs[1][0][layout]["truth"] for layout in layouts}


def test_every_layout_loads_every_other(runs):
    folder, truths = runs[0], truths_of(runs, LAYOUTS)
    for wrong in on_ranks(4, lambda rank: load_each(folder, LAYOUTS, truths), timeout=800):
        assert len(wrong) == len(LAYOUTS) ** 2
        assert {pair: keys for pair, keys in wrong.items() if keys} == {}


def test_every_layout_loads_on_three_ranks_and_goes_on_to_two(runs):
    folder, truths, targets = runs[0], truths_of(runs, LAYOUTS), ANY_SIZE[:-1]
    for wrong in on_ranks(3, lambda rank: load_each(folder, targets, truths, "three-"), timeout=800):
        assert {pair: keys for pair, keys in wrong.items() if keys} == {}
    again = {f"three-{target}": truths[LAYOUTS[-1]] for target in targets}
    for wrong in on_ranks(2, lambda rank: load_each(folder, ANY_SIZE, again), timeout=800):
        assert {pair: keys for pair, keys in wrong.items() if keys} == {}


def test_every_layout_loads_into_one_plain_process(runs):
    wrong = alone(load_each, runs[0], ["plain"], truths_of(runs, LAYOUTS))
    assert not isinstance(wrong, Raised), wrong.trace
    assert wrong == {(layout, "plain"): [] for layout in LAYOUTS}


def test_an_offline_reshard_loads_without_the_option(runs):
    folder, sources = runs[0], ["fsdp2_tp_uneven", "fsdp1", "zero"]
    for source in sources:
        zckpt.reshard(folder / source, folder / f"two-{source}", world_size=2)

    def load(rank):
        job = Job("fsdp2", 50)
        return {source: zckpt.load(folder / f"two-{source}", job.weights()) and job.truth() for source in sources}

    assert on_ranks(2, load) == [truths_of(runs, sources)] * 2
