"""Real Trainers, saving and resuming through the plug-in."""

import dataclasses
import enum
import os
from argparse import Namespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import zckpt
from tests.support.ranks import on_ranks

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")

from zckpt.integrations.lightning import load_from_checkpoint  # noqa: E402
from zckpt.torch import CheckpointIO  # noqa: E402

# The validation score by epoch. The best two are those of epochs 1 and 3, and two worse ones follow.
SCORES = [5.0, 2.0, 3.0, 1.0, 4.0, 6.0, 7.0, 8.0]


def new_model(package, seed, **hparams):
    class Model(package.LightningModule):
        def __init__(self, width=6, options=None):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 4))

        def training_step(self, batch, index):
            return (self.net(batch) - batch.sin()).square().mean()

        def validation_step(self, batch, index):
            self.log("score", SCORES[self.current_epoch])

        def configure_optimizers(self):
            optim = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optim], [torch.optim.lr_scheduler.MultiStepLR(optim, [1, 5], gamma=0.5)]

    torch.manual_seed(seed)
    return Model(**hparams)


def fit(package, folder, epochs, *, seed=0, resume=None, save_last=True, plugin=None, **options):
    callbacks = package.callbacks
    trainer = package.Trainer(
        plugins=[plugin or CheckpointIO()],
        callbacks=[
            callbacks.ModelCheckpoint(folder, "{epoch}", monitor="score", save_top_k=2, save_last=save_last),
            callbacks.EarlyStopping("score", patience=3),
        ],
        max_epochs=epochs,
        accelerator="cpu",
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        **options,
    )
    data = torch.randn(16, 4, generator=torch.Generator().manual_seed(trainer.global_rank))
    model = new_model(package, seed, options=Namespace(betas=(0.9, 0.99)))
    trainer.fit(model, DataLoader(data, 8), DataLoader(data, 16), ckpt_path=resume)
    return trainer


def outcome(trainer):
    optim = trainer.optimizers[0]
    moments = [one for state in optim.state.values() for one in state.values()]
    tensors = [one.tolist() for one in (*trainer.lightning_module.state_dict().values(), *moments)]
    return tensors, optim.param_groups[0]["lr"], trainer.global_step


def resume_and_compare(package, folder, **options):
    whole = fit(package, folder / "whole", 8, **options)
    assert whole.current_epoch == 7  # stopped early
    fit(package, folder / "parts", 3, **options)
    resumed = fit(package, folder / "parts", 8, seed=1, resume="last", **options)
    assert resumed.ckpt_path == str(folder / "parts/last.ckpt")
    assert outcome(resumed) == outcome(whole)
    assert sorted(os.listdir(folder / "parts")) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    return resumed


@pytest.mark.parametrize(("name", "save_last"), [("lightning.pytorch", True), ("pytorch_lightning", "link")])
def test_a_trainer_resumes_bit_identically_and_keeps_the_best(tmp_path, name, save_last):
    trainer = resume_and_compare(pytest.importorskip(name), tmp_path, save_last=save_last)
    best = trainer.checkpoint_callback.best_model_path
    assert zckpt.verify(best).ok
    assert zckpt.open(best).step == 8
    trainer.validate(dataloaders=DataLoader(torch.ones(2, 4), 2), ckpt_path="best", verbose=False)
    assert trainer.lightning_module.net[0].weight.tolist() == zckpt.open(best)["state_dict/net.0.weight"][...].tolist()


def test_ddp_resumes_bit_identically(tmp_path):
    def job(rank):
        # With LOCAL_RANK, Lightning starts no processes. It finds the group running, and so never uses the port.
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        return resume_and_compare(lightning.pytorch, tmp_path, strategy="ddp", devices=2).world_size

    assert on_ranks(2, job, timeout=280) == [2, 2]


def test_early_stopping_remembers_its_wait_behind_the_async_wrapper(tmp_path):
    package = lightning.pytorch
    plugin = package.plugins.AsyncCheckpointIO(CheckpointIO(compression="zstd"))
    trainer = fit(package, tmp_path / "run", 6, plugin=CheckpointIO())
    trainer.strategy.checkpoint_io = plugin
    trainer.save_checkpoint(tmp_path / "waiting.ckpt")
    plugin.teardown()
    assert trainer.early_stopping_callback.wait_count == 2
    resumed = fit(package, tmp_path / "run", 8, resume=tmp_path / "waiting.ckpt")
    assert resumed.global_step == trainer.global_step + 2


def test_a_model_is_rebuilt_from_its_hyperparameters(tmp_path):
    trained = fit(lightning.pytorch, tmp_path, 1).lightning_module
    checkpoint = CheckpointIO().load_checkpoint(tmp_path / "last.ckpt", map_location="cpu")
    assert checkpoint["hyper_parameters"] == {"width": 6, "options": Namespace(betas=(0.9, 0.99))}
    model = new_model(lightning.pytorch, 1, **checkpoint["hyper_parameters"])
    model.load_state_dict(checkpoint["state_dict"])
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    with pytest.raises(IsADirectoryError):  # as the docs warn: this method never asks a plug-in
        type(model).load_from_checkpoint(tmp_path / "last.ckpt")


class Kind(enum.Enum):
    WIDE = "wide"


@dataclasses.dataclass
class Settings:
    width: int
    kind: Kind


class Typed(lightning.LightningModule):
    def __init__(self, settings: Settings, cfg=None, label="old"):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Linear(settings.width, 1)


def save_with_the_plug_in(model, path):
    trainer = lightning.Trainer(plugins=[CheckpointIO()], accelerator="cpu", logger=False)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(path)


def test_one_call_makes_a_module_with_the_classes_of_its_annotations(tmp_path):
    saved = Typed(Settings(3, Kind.WIDE))
    save_with_the_plug_in(saved, tmp_path / "c")
    model = load_from_checkpoint(Typed, tmp_path / "c", label="new")
    assert dict(model.hparams) == {"settings": Settings(3, Kind.WIDE), "cfg": None, "label": "new"}
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert load_from_checkpoint(Typed, tmp_path / "c", map_location="meta").net.weight.is_meta
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_from_checkpoint(Typed, tmp_path / "c", settings=Settings(4, Kind.WIDE))
    with pytest.raises(zckpt.CheckpointError, match="subclass of LightningModule"):
        load_from_checkpoint(tmp_path / "c", Typed)


def test_a_config_among_the_arguments_comes_back_unless_it_would_call_a_resolver(tmp_path):
    config = pytest.importorskip("omegaconf").DictConfig
    save_with_the_plug_in(Typed(Settings(3, Kind.WIDE), config({"a": 1, "b": "${a}"})), tmp_path / "c")
    assert load_from_checkpoint(Typed, tmp_path / "c").hparams.cfg.b == 1
    save_with_the_plug_in(Typed(Settings(3, Kind.WIDE), config({"b": "${oc.decode:'1'}"})), tmp_path / "c")
    with pytest.raises(zckpt.StateMismatchError, match="calls a resolver"):
        load_from_checkpoint(Typed, tmp_path / "c")
    assert load_from_checkpoint(Typed, tmp_path / "c", cfg=config({"b": 2})).hparams.cfg.b == 2


def test_an_instantiator_in_a_checkpoint_is_not_called_unasked(tmp_path):
    saved = Typed(Settings(3, Kind.WIDE))
    saved.hparams["_instantiator"] = "lightning.pytorch.cli.instantiate_module"
    save_with_the_plug_in(saved, tmp_path / "c")
    with pytest.raises(zckpt.CheckpointError, match="If you trust its author, pass _instantiator="):
        load_from_checkpoint(Typed, tmp_path / "c")
    assert load_from_checkpoint(Typed, tmp_path / "c", _instantiator=None).hparams.settings == saved.hparams.settings


def test_the_plug_in_warns_of_a_class_that_a_callback_will_not_get_back(tmp_path):
    CheckpointIO().save_checkpoint({"callbacks": {"Mine": {"settings": Settings(3, None)}}}, tmp_path / "c")
    with pytest.warns(RuntimeWarning, match="callbacks/Mine/settings.*plain data"):
        loaded = CheckpointIO().load_checkpoint(tmp_path / "c")
    assert loaded == {"callbacks": {"Mine": {"settings": {"width": 3, "kind": None}}}}


def test_a_name_that_lightning_has_lost_is_named(tmp_path, monkeypatch):
    save_with_the_plug_in(Typed(Settings(3, Kind.WIDE)), tmp_path / "c")
    monkeypatch.delattr("lightning.pytorch.core.saving._load_state")
    with pytest.raises(zckpt.CheckpointError, match="needs _load_state"):
        load_from_checkpoint(Typed, tmp_path / "c")


def test_fabric_saves_and_loads(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    config = lightning.fabric.utilities.AttributeDict
    saved, fresh = (config(model=fabric.setup(nn.Linear(2, 2)), config=config(seed=seed)) for seed in (0, 1))
    fabric.save(tmp_path / "c", saved)
    fabric.load(tmp_path / "c", fresh)
    assert torch.equal(fresh.model.weight, saved.model.weight)
    assert fresh.config.seed == 0
    assert zckpt.verify(tmp_path / "c").ok


def test_an_object_that_would_not_come_back_is_refused(tmp_path):
    with pytest.raises(zckpt.CheckpointError, match=r"hyper_parameters/loss.*ignore="):
        CheckpointIO().save_checkpoint({"hyper_parameters": {"loss": nn.MSELoss()}}, tmp_path / "c")
    assert not os.listdir(tmp_path)


def test_a_link_is_replaced_or_removed_but_never_its_target(tmp_path):
    plugin, best, last = CheckpointIO(), tmp_path / "best.ckpt", tmp_path / "last.ckpt"
    plugin.save_checkpoint({"epoch": 1}, best)
    last.symlink_to(best.name)
    plugin.remove_checkpoint(last)
    last.symlink_to(best.name)
    with pytest.raises(zckpt.CheckpointError):
        plugin.save_checkpoint({"epoch": object()}, last)
    assert plugin.load_checkpoint(last) == {"epoch": 1}
    plugin.save_checkpoint({"epoch": 2}, last)
    assert [plugin.load_checkpoint(path)["epoch"] for path in (best, last)] == [1, 2]


def test_what_is_not_a_checkpoint_is_neither_unpickled_nor_emptied(tmp_path):
    plugin = CheckpointIO()
    torch.save({"epoch": 1}, tmp_path / "old.ckpt")
    with pytest.raises(zckpt.CheckpointError, match="zckpt convert"):
        plugin.load_checkpoint(tmp_path / "old.ckpt")
    with pytest.raises(zckpt.CheckpointNotFoundError):
        plugin.load_checkpoint(tmp_path / "none.ckpt")
    plugin.remove_checkpoint(tmp_path / "none.ckpt")
    plugin.remove_checkpoint(tmp_path)
    assert os.listdir(tmp_path) == ["old.ckpt"]
    plugin.remove_checkpoint(tmp_path / "old.ckpt")
    assert not os.listdir(tmp_path)


def test_damage_is_refused(tmp_path):
    CheckpointIO().save_checkpoint({"w": torch.ones(4)}, tmp_path / "c")
    (tmp_path / "c/arrays/w/c.0").write_bytes(bytes(16))
    with pytest.raises(zckpt.CorruptCheckpointError):
        CheckpointIO().load_checkpoint(tmp_path / "c")


def test_channels_last_with_fused_adamw_resumes_bit_identically(tmp_path):
    class Convolution(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            torch.manual_seed(seed)
            self.net = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

        def training_step(self, batch):
            return self.net(batch).sin().mean()

        def configure_optimizers(self):
            # The fused step goes through a parameter and its moments in memory order, whatever their strides.
            return torch.optim.AdamW(self.parameters(), lr=0.1, fused=True)

    def run(seed, epochs, resume=None):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        trainer = lightning.Trainer(plugins=[CheckpointIO()], max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(Convolution(seed), DataLoader(data, 2), ckpt_path=resume)
        return trainer

    data = torch.randn(4, 3, 5, 5)
    run(0, 1).save_checkpoint(tmp_path / "c")
    assert outcome(run(1, 3, tmp_path / "c")) == outcome(run(0, 3))


@pytest.mark.parametrize("device", [None, "cpu", "meta"])
def test_map_location_ends_as_in_torch_load(tmp_path, device):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
    tied = torch.arange(6.0).view(2, 3).t()
    checkpoint = {"state_dict": model.state_dict(), "tied": [tied, tied], "options": Namespace(scale=torch.ones(1))}
    CheckpointIO().save_checkpoint(checkpoint, tmp_path / "c")
    torch.save(checkpoint, tmp_path / "c.pt")
    ours = CheckpointIO().load_checkpoint(tmp_path / "c", map_location=device)
    theirs = torch.load(tmp_path / "c.pt", map_location=device, weights_only=False)

    def tensors(loaded):
        return [*loaded["state_dict"].values(), *loaded["tied"], loaded["options"].scale]

    torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=0, atol=0, check_stride=True)
    assert ours["state_dict"]._metadata == theirs["state_dict"]._metadata
    assert ours["tied"][0] is ours["tied"][1]


def test_the_plugin_shares_what_has_not_changed_and_leaves_out_what_it_is_told_to(tmp_path):
    fit(lightning.pytorch, tmp_path, 2, plugin=CheckpointIO(incremental=True, exclude="net.1"))
    best, last = tmp_path / "epoch=1.ckpt", tmp_path / "last.ckpt"
    assert list(zckpt.open(last).state["state_dict"]) == ["net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"]
    assert (last / "arrays/state_dict/net.0.weight/c.0.0").samefile(best / "arrays/state_dict/net.0.weight/c.0.0")
    assert zckpt.verify(last).ok
    with pytest.warns(RuntimeWarning, match="has only a part of the model"):
        CheckpointIO().load_checkpoint(last)
