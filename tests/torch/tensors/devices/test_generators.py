"""RngState covers the generator of any accelerator."""

import pytest
import torch

import zckpt
from tests.torch.tensors.devices.stand_in import StandIn

STATE = {"rng": zckpt.RngState()}


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_the_devices_generator_is_saved_under_its_type_and_restored(tmp_path, gpu, kind):
    zckpt.save(tmp_path / "c", STATE)
    gpu.generator.state = b"later"
    zckpt.load(tmp_path / "c", STATE)
    assert gpu.generator.state == b"first"
    zckpt.load(tmp_path / "c", plain := {"rng": zckpt.PerRank(None)})
    assert plain["rng"].value[kind] == b"first"


def test_a_seed_from_before_the_device_was_initialized_does_not_win_over_a_load(tmp_path, gpu):
    zckpt.save(tmp_path / "c", STATE)
    gpu.generator.is_initialized, gpu.generator.pending_seed = False, b"seed"
    zckpt.load(tmp_path / "c", STATE)
    assert bytes(torch.cuda.get_rng_state().tolist()) == b"first"


def test_a_device_that_is_not_in_use_stays_uninitialized(tmp_path, gpu):
    gpu.generator.is_initialized = False
    zckpt.save(tmp_path / "c", STATE)
    zckpt.load(tmp_path / "c", STATE)
    assert not gpu.generator.is_initialized


@pytest.mark.parametrize("kind", ["xpu"])
def test_a_checkpoint_from_another_type_of_device_restores_the_other_generators(tmp_path, kind, request):
    with pytest.MonkeyPatch.context() as patch, StandIn("cuda").installed(patch):
        zckpt.save(tmp_path / "c", STATE)
    expected = torch.rand(3)
    gpu = request.getfixturevalue("gpu")
    gpu.generator.state = b"own"
    zckpt.load(tmp_path / "c", STATE)
    assert torch.equal(torch.rand(3), expected)
    assert gpu.generator.state == b"own"
