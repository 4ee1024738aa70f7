"""Real Trainers with FSDP2 and tensor parallelism. The right answer is a run that was never interrupted."""

import dataclasses
import enum
import errno
import functools
import os
import signal
import threading
import traceback
import warnings
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import zckpt
from tests.support.ranks import Died, on_ranks, outcomes
from zckpt.engine.save import background
from zckpt.engine.save.protocol import Save
from zckpt.integrations.lightning import ModelParallelStrategy, load_from_checkpoint
from zckpt.torch import CheckpointIO, ElasticSampler

DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
SCORES = [5.0, 2.0, 3.0, 1.0, 4.0, 6.0]


class Model(pl.LightningModule):
    def __init__(self, width=6):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.Linear(width, 4), nn.Dropout(0.3), nn.Linear(4, 4))

    def configure_model(self):
        if self.device_mesh is None or isinstance(self.net[0].weight, DTensor):
            return
        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def training_step(self, batch):
        return (self.net(batch) - batch.sin()).square().mean()

    def validation_step(self, batch):
        # As with any metric that is not synced, each rank has its own.
        self.log("score", SCORES[self.current_epoch] + self.global_rank / 8)

    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.parameters(), lr=0.1, foreach=False)
        return [optim], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optim, 0.9), "interval": "step"}]


class OneCycle(Model):
    """Has Lightning start the loader before it loads a checkpoint."""

    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.parameters(), foreach=False)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optim, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return [optim], [{"scheduler": schedule, "interval": "step"}]


def with_persistent_workers(data, batch_size):
    return DataLoader(data, batch_size, num_workers=1, persistent_workers=True, multiprocessing_context="fork")


def shuffled(data, batch_size):
    return StatefulDataLoader(data, batch_size, shuffle=True)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA[torch.distributed.get_rank() :: 4])


class Drifting(torch.utils.data.Dataset):
    """Has a state that outlasts an epoch."""

    def __init__(self):
        self.reads = 0

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        self.reads += 1
        return DATA[index] + self.reads / 8

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def on_batch(action):
    return pl.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: action(trainer))


def fit(folder, *callbacks, seed=0, resume=None, model=Model, tensor=1, strategy=ModelParallelStrategy, **options):
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    # With LOCAL_RANK, Lightning starts no processes. It finds the group running, and so never uses the port.
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    loader = options.pop("loader", DataLoader)
    trainer = pl.Trainer(
        strategy=strategy(size // tensor, tensor),
        devices=size,
        accelerator="cpu",
        callbacks=list(callbacks),
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(one, ModelCheckpoint) for one in callbacks),
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
        **{"max_epochs": 3, "num_sanity_val_steps": 0} | options,
    )
    torch.manual_seed(seed)
    module = model()
    torch.manual_seed(100 * seed + rank // tensor)
    trainer.fit(module, loader(DATA, 2), DataLoader(DATA, 8), ckpt_path=resume)
    return trainer


def in_background(*sizes):
    return ModelParallelStrategy(*sizes, background=True)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).tolist()


def outcome(trainer):
    optim = trainer.optimizers[0]
    weights = {name: whole(tensor) for name, tensor in trainer.lightning_module.state_dict().items()}
    moments = [
        {key: whole(one) for key, one in optim.state[param].items()} for param in optim.param_groups[0]["params"]
    ]
    return weights, moments, optim.param_groups[0]["lr"], trainer.global_step


def recording(seen):
    """Notes the state before each step, by the number of steps so far."""
    return on_batch(lambda trainer: seen.setdefault(trainer.global_step, outcome(trainer)))


def every_step(folder, steps=1):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=steps, save_last=True)


def killed_run(rank, folder):
    """Dies while the checkpoint of step 7 is being written. That of step 6 lies in the middle of an epoch."""
    run = Save.run

    def die_at_seven(save):
        if "step=7" in str(save._request.path):
            os.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        return run(save)

    Save.run = die_at_seven
    fit(folder, every_step(folder), strategy=in_background, loader=StatefulDataLoader)


def resumed_run(rank, folder, **options):
    seen = {}
    keeper = ModelCheckpoint(folder, save_top_k=0)
    trainer = fit(folder, keeper, recording(seen), seed=1, resume="last", loader=StatefulDataLoader, **options)
    return seen, outcome(trainer)


def test_a_killed_run_resumes_bit_for_bit_and_on_other_ranks(tmp_path):
    def on_two(rank):
        seen = {}
        unbroken = fit(tmp_path / "unbroken", recording(seen), loader=StatefulDataLoader)
        return (seen, outcome(unbroken)), resumed_run(rank, tmp_path), resumed_run(rank, tmp_path, tensor=2)

    assert Died(-signal.SIGKILL) in outcomes(2, killed_run, tmp_path, timeout=600)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["last.ckpt", "step=6.ckpt"]
    (states, end), (resumed_states, resumed_end), (parallel_states, _) = on_ranks(2, on_two, timeout=600)[0]
    assert min(resumed_states) == 6
    assert resumed_end == end
    assert parallel_states[6] == states[6]
    other_states, _ = on_ranks(3, resumed_run, tmp_path, timeout=600)[0]
    assert other_states[6] == states[6]

    model = load_from_checkpoint(Model, tmp_path / "last.ckpt")
    assert {name: whole(tensor) for name, tensor in model.state_dict().items()} == states[6][0]


def keepers_for_everywhere(folder):
    return [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
        ModelCheckpoint(folder, "ended-{step}", save_on_train_epoch_end=True, save_top_k=-1),
        ModelCheckpoint(folder, "validated-{step}", monitor="epoch", save_on_train_epoch_end=False, save_top_k=-1),
    ]


def resumes_exactly_from_everywhere(folder):
    """From inside an epoch and from its last step, from after a validation, and from the end of an epoch."""
    everywhere = ["step=6", "step=4", "validated-step=4", "ended-step=4"]
    cases = [
        ({"loader": StatefulDataLoader, "val_check_interval": 2}, [*everywhere, "validated-step=6"]),
        ({"loader": StatefulDataLoader, "tensor": 2, "limit_train_batches": 4}, everywhere),
        ({"loader": DataLoader}, everywhere[1:]),
        ({"loader": StatefulDataLoader, "model": OneCycle}, ["step=6", "ended-step=4"]),
        ({"loader": shuffled, "use_distributed_sampler": False, "max_epochs": 2}, ["ended-step=8"]),
        ({"loader": lambda _, size: StatefulDataLoader(Stream(), size)}, ["ended-step=2"]),
        ({"loader": lambda _, size: StatefulDataLoader(Drifting(), size), "max_epochs": 2}, everywhere[1:]),
        ({"loader": with_persistent_workers, "max_epochs": 2}, ["ended-step=4"]),
    ]
    for number, (options, names) in enumerate(cases):
        own = folder / str(number)
        expected = outcome(fit(own, *keepers_for_everywhere(own), **options))
        for name in names:
            assert outcome(fit(own, seed=1, resume=own / f"{name}.ckpt", **options)) == expected, (options, name)


def warns_of_a_shuffle_that_lightning_hides(folder):
    fit(folder, every_step(folder), loader=shuffled, max_steps=1)
    with pytest.warns(RuntimeWarning, match="order of the samples is not restored"):
        fit(folder, resume=folder / "last.ckpt", loader=shuffled, max_steps=2)


def samples_of(folder, *callbacks, tensor, **options):
    """The samples that all ranks train on in each epoch, and the epochs that end in a validation."""
    seen, validated = [], []
    noting = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda trainer, _, batch, __: seen.append((trainer.current_epoch, batch[:, 0].tolist())),
        on_validation_end=lambda trainer, _: validated.append(trainer.current_epoch),
    )

    def loader(data, size):
        return StatefulDataLoader(data, size, sampler=ElasticSampler(data, 2 // tensor, rank // tensor))

    rank, everyones = torch.distributed.get_rank(), [None, None]
    fit(folder, noting, *callbacks, tensor=tensor, loader=loader, max_epochs=2, **options)
    torch.distributed.all_gather_object(everyones, seen)
    batches = [batch for own in everyones[::tensor] for batch in own]
    return [sorted(one for at, batch in batches if at == epoch for one in batch) for epoch in (0, 1)], validated


def takes_each_sample_once_on_another_mesh(folder):
    order = [DATA[index, 0].item() for index in ElasticSampler(DATA, 1, 0)]
    cases = {
        (1, 2): {"step=2": 8, "step=4": 16, "validated-step=4": 16, "ended-step=4": 16},
        (2, 1): {"step=6": 12, "step=8": 16},
    }
    for (before, after), taken_by_name in cases.items():
        own = folder / str(before)
        samples_of(own, *keepers_for_everywhere(own), tensor=before)
        for name, taken in taken_by_name.items():
            with pytest.warns(RuntimeWarning, match="So the random generators are not restored"):
                samples, validated = samples_of(own, tensor=after, resume=own / f"{name}.ckpt")
            assert samples == [sorted(order[taken:]), sorted(order)], (before, name)
            assert taken == len(DATA) or validated == [0, 1]


class Phase(enum.Enum):
    WARM_UP = 1
    DECAY = 2


@dataclasses.dataclass
class Plan:
    phase: Phase = Phase.WARM_UP


class Planner(pl.Callback):
    def __init__(self, plan):
        self.plan = plan

    def state_dict(self):
        return {"plan": self.plan}

    def load_state_dict(self, state):
        self.plan = state["plan"]


def gives_callbacks_their_classes_and_allows_changed_hyperparameters(folder):
    def with_options(**fields):
        model = Model()
        model.hparams["options"] = dataclasses.make_dataclass("Options", fields)(**fields)
        return model

    saved = Planner(Plan(Phase.DECAY))
    fit(folder, every_step(folder), saved, model=lambda: with_options(phase=Phase.DECAY), max_steps=1)
    for action, fields in [("error", {"phase": Phase.DECAY}), ("ignore", {"added": 1})]:
        resumed, model = Planner(Plan()), functools.partial(with_options, **fields)
        with warnings.catch_warnings():
            warnings.simplefilter(action, RuntimeWarning)
            fit(folder, resumed, model=model, resume=folder / "last.ckpt", max_steps=1)
        assert resumed.plan == saved.plan


class Configured(Model):
    def __init__(self, cfg):
        super(Model, self).__init__()
        self.save_hyperparameters(cfg)
        self.net = nn.Sequential(nn.Linear(4, cfg.sizes.width), nn.Linear(cfg.sizes.width, 4))


def resumes_with_a_hydra_config(folder):
    from omegaconf import DictConfig

    cfg = DictConfig({"base": 6, "sizes": {"width": "${base}"}})
    expected = fit(folder, ModelCheckpoint(folder, "{epoch}", save_top_k=-1), model=lambda: Configured(cfg))
    assert outcome(fit(folder, model=lambda: Configured(cfg), resume=folder / "epoch=0.ckpt")) == outcome(expected)
    model = load_from_checkpoint(Configured, folder / "epoch=2.ckpt")
    assert type(model.hparams) is DictConfig
    assert model.hparams == cfg


def keeps_the_best_and_the_last(folder):
    for name, strategy, last in [
        ("a", ModelParallelStrategy, "link"),
        ("b", in_background, True),
        ("c", in_background, "link"),
    ]:
        own = folder / name

        def keeper(own=own, last=last):
            return ModelCheckpoint(own, "{epoch}", monitor="score", save_top_k=2, save_last=last)

        fit(own, keeper(), strategy=strategy, max_epochs=2)
        trainer = fit(own, keeper(), strategy=strategy, max_epochs=5, resume="last")
        trainer.strategy.barrier()
        assert sorted(os.listdir(own)) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    trainer.validate(dataloaders=DataLoader(DATA, 8), ckpt_path="best", verbose=False)
    best = zckpt.open(own / "epoch=3.ckpt")
    assert whole(trainer.lightning_module.net[0].weight) == best["state_dict/net.0.weight"][...].tolist()


def trains_on_while_it_saves_and_keeps_the_old_checkpoint_if_that_fails(folder):
    run, has_gone_on = Save.run, threading.Event()

    def fail_at_four(save):
        if "step=4" not in str(save._request.path):
            return run(save)
        assert has_gone_on.wait(100)
        with mock.patch("os.fsync", side_effect=OSError(errno.EIO, "Input/output error")):
            return run(save)

    keeper = ModelCheckpoint(folder, "{step}", every_n_train_steps=2)
    going_on = on_batch(lambda trainer: trainer.global_step == 4 and has_gone_on.set())
    with mock.patch.object(Save, "run", fail_at_four), pytest.raises(zckpt.CheckpointError, match="Input/output"):
        fit(folder, keeper, going_on, strategy=in_background, max_steps=5)
    assert [path.name for path in folder.glob("[!.]*")] == ["step=2.ckpt"]


def does_not_reuse_the_name_of_a_running_save(folder):
    """Each background save runs only once something waits for it."""
    run, wait, is_awaited = Save.run, background.wait_until_idle, threading.Event()

    def run_when_awaited(save):
        assert is_awaited.wait(100)
        return run(save)

    def wait_and_tell():
        is_awaited.set()
        wait()
        is_awaited.clear()

    keeper = ModelCheckpoint(folder, "best", monitor="score", save_top_k=2)
    with (
        mock.patch.object(Save, "run", run_when_awaited),
        mock.patch("zckpt.integrations.lightning.strategy.saves", wraps=background, wait_until_idle=wait_and_tell),
    ):
        fit(folder, keeper, strategy=in_background, max_epochs=2)
    assert [zckpt.open(folder / name).step for name in ("best.ckpt", "best-v1.ckpt")] == [4, 8]


def finishes_a_save_that_another_caller_asks_for(folder):
    def save(trainer):
        with mock.patch.object(background, "async_save", side_effect=AssertionError):
            trainer.save_checkpoint(folder / "hpc_ckpt_1.ckpt")
        assert zckpt.open(folder / "hpc_ckpt_1.ckpt").step == 0

    fit(folder, every_step(folder), on_batch(save), strategy=in_background, max_steps=1)


def takes_over_from_lightnings_own_strategy(folder):
    stock = pl.strategies.ModelParallelStrategy
    for name, strategy in [("sharded", stock), ("full", lambda *sizes: stock(*sizes, False))]:
        own, seen = folder / name, {}
        before = outcome(fit(own, every_step(own, 4), strategy=strategy, max_epochs=1))
        trainer = fit(own, every_step(own, 4), recording(seen), seed=1, resume="last", max_epochs=2)
        trainer.strategy.barrier()
        assert seen[4] == before
        assert sorted(os.listdir(own)) == ["last.ckpt", "step=8.ckpt"]
        assert zckpt.open(own / "last.ckpt").step == 8
        assert not (own / "last.ckpt/meta.pt").exists()


def takes_over_from_ddp_with_the_plug_in(folder):
    seen = {}
    before = fit(folder, every_step(folder, 4), strategy=lambda *_: "ddp", plugins=[CheckpointIO()], max_epochs=1)
    fit(folder, recording(seen), seed=1, resume=folder / "last.ckpt", max_epochs=2)
    assert seen[4] == outcome(before)


class Partial(Model):
    """Leaves its frozen layer out of checkpoints, and adds a sharded tensor and a value of its own."""

    def __init__(self):
        super().__init__()
        self.strict_loading = False
        self.net[4].requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.4.weight"], checkpoint["state_dict"]["net.4.bias"]
        checkpoint["extra"] = {"doubled": 2 * self.net[0].weight.detach(), "rank": self.global_rank}

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["extra"]["rank"] == 0
        assert whole(checkpoint["extra"]["doubled"]) == whole(2 * self.net[0].weight)


def lets_hooks_change_the_checkpoint(folder):
    expected = outcome(fit(folder, ModelCheckpoint(folder, "{epoch}", save_top_k=-1), model=Partial))
    assert "state_dict/net.4.weight" not in zckpt.open(folder / "epoch=0.ckpt")
    assert outcome(fit(folder, model=Partial, resume=folder / "epoch=0.ckpt")) == expected
    with pytest.raises(zckpt.StateMismatchError, match=r"net\.4\.weight"):
        fit(folder, resume=folder / "epoch=0.ckpt")


def keeps_the_lowest_ranks_tensor_if_asked(folder):
    def with_buffer():
        model = Partial()
        model.register_buffer("mean", torch.tensor(float(torch.distributed.get_rank())))
        return model

    with pytest.raises(zckpt.ReplicaMismatchError, match="replicas='lowest'"):
        fit(folder, every_step(folder), model=with_buffer, max_steps=1)
    lowest = functools.partial(ModelParallelStrategy, replicas="lowest")
    fit(folder, every_step(folder), model=with_buffer, strategy=lowest, max_steps=1)
    assert zckpt.open(folder / "last.ckpt")["state_dict/mean"][...] == 0


def refuses_what_it_cannot_resume_from(folder):
    trainer = fit(folder, max_epochs=1, strategy=in_background)
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    assert (folder / "weights.ckpt").exists()
    with pytest.raises(zckpt.StateMismatchError, match="only the weights"):
        fit(folder, resume=folder / "weights.ckpt")
    with pytest.raises(zckpt.CheckpointNotFoundError):
        fit(folder, resume=folder / "none.ckpt")
    trainer.lightning_module.hparams["loss"] = nn.MSELoss()
    with pytest.raises(zckpt.CheckpointError, match=r"hyper_parameters/loss.*ignore="):
        trainer.save_checkpoint(folder / "loss.ckpt")


SCENARIOS = [
    resumes_exactly_from_everywhere,
    warns_of_a_shuffle_that_lightning_hides,
    takes_each_sample_once_on_another_mesh,
    gives_callbacks_their_classes_and_allows_changed_hyperparameters,
    does_not_reuse_the_name_of_a_running_save,
    finishes_a_save_that_another_caller_asks_for,
    keeps_the_lowest_ranks_tensor_if_asked,
    resumes_with_a_hydra_config,
    keeps_the_best_and_the_last,
    trains_on_while_it_saves_and_keeps_the_old_checkpoint_if_that_fails,
    takes_over_from_lightnings_own_strategy,
    takes_over_from_ddp_with_the_plug_in,
    lets_hooks_change_the_checkpoint,
    refuses_what_it_cannot_resume_from,
]


def play_all(rank, root):
    failures = {}
    for scenario in SCENARIOS:
        try:
            scenario(root / scenario.__name__)
        except Exception:
            failures[scenario.__name__] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """The scenarios share two ranks, since importing Lightning takes longer than all of them."""
    return on_ranks(2, play_all, tmp_path_factory.mktemp("lightning"), timeout=600)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_the_strategy(failures, name):
    if "hydra" in name:
        pytest.importorskip("omegaconf")
    for by_name in failures:
        if name in by_name:
            pytest.fail(by_name[name], pytrace=False)


def test_a_full_checkpoint_is_refused():
    with pytest.raises(zckpt.CheckpointError, match="never gathers"):
        ModelParallelStrategy(2, 1, False)


class PartlyFrozen(Model):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        self.strict_loading = False


@pytest.mark.parametrize(
    "options", [{"incremental": True}, {"exclude": "net.0"}, {"include": ["net.2", "net.4"]}], ids=lambda one: min(one)
)
def test_frozen_weights_are_shared_or_left_out_and_the_run_resumes_bit_for_bit(tmp_path, options):
    def job(rank):
        strategy = functools.partial(ModelParallelStrategy, background=True, **options)
        keeper = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        unbroken = fit(tmp_path, keeper, model=PartlyFrozen, strategy=strategy)
        resumed = fit(tmp_path, model=PartlyFrozen, resume=tmp_path / "epoch=1.ckpt")
        return outcome(resumed) == outcome(unbroken)

    assert on_ranks(2, job, timeout=600) == [True, True]
    links = [file.stat().st_nlink for file in tmp_path.glob("epoch=2.ckpt/arrays/state_dict/net.0.weight/c.*")]
    assert links == ([3, 3] if "incremental" in options else [])


def test_trained_weights_cannot_be_left_out(tmp_path):
    def job(rank):
        with pytest.raises(zckpt.CheckpointError, match=r"require grad, such as 'net\.2\.weight'"):
            fit(tmp_path, model=PartlyFrozen, strategy=functools.partial(ModelParallelStrategy, include="net.4"))

    on_ranks(2, job, timeout=600)
