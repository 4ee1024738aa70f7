"""Every dtype and every kind of view is saved and loaded bit for bit; what cannot be is refused by name."""

import pytest
import torch
from torch import nn

import zckpt
from tests.torch.exact import frozen
from zckpt.torch.tensors.describe import DTYPES

VIEWS = {
    "dense": lambda base: base,
    "transposed": lambda base: base.permute(2, 0, 1),
    "stepped": lambda base: base[1:, ::2, 1::3],
    "column": lambda base: base[:, 1, 2],
    "scalar": lambda base: base[1, 2, 3],
    "empty": lambda base: base[:, :0],
}


def noise(dtype, seed):
    """Random bits, so NaNs with payloads too."""
    limit, generator = 2 if dtype == torch.bool else 256, torch.Generator().manual_seed(seed)
    return torch.randint(limit, (4, 16, 8 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_any_view_of_any_dtype_comes_back_bit_for_bit(tmp_path, dtype):
    saved = {name: view(noise(dtype, 0)) for name, view in VIEWS.items()}
    zckpt.save(tmp_path / "c", saved)
    zckpt.load(tmp_path / "c", fresh := {})
    assert frozen(fresh) == frozen(saved)
    bases = {name: noise(dtype, 1) for name in VIEWS}
    zckpt.load(tmp_path / "c", {name: view(bases[name]) for name, view in VIEWS.items()})
    for name, view in VIEWS.items():
        expected = noise(dtype, 1)
        copyable = torch.uint8 if dtype == torch.float4_e2m1fn_x2 else dtype  # torch 2.8 cannot copy float4
        view(expected).view(copyable).copy_(saved[name].view(copyable))
        assert frozen(bases[name]) == frozen(expected), name


@pytest.mark.parametrize("save", [zckpt.save, lambda *args: zckpt.async_save(*args).result()], ids=["sync", "async"])
@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag, lambda z: z.mH[::2], lambda z: z[0, 0].conj()])
def test_lazily_conjugated_and_negated_views_mean_their_values(tmp_path, save, view):
    base, other = torch.randn(3, 4, dtype=torch.complex64), torch.zeros(3, 4, dtype=torch.complex64)
    assert view(base).is_conj() or view(base).is_neg()
    save(tmp_path / "c", {"view": view(base), "base": base})
    assert zckpt.open(tmp_path / "c")["view"][...].tobytes() == frozen(view(base))[2]
    zckpt.load(tmp_path / "c", {"view": view(other)}, include="view")
    assert frozen(view(other)) == frozen(view(base))


def test_a_broadcast_tensor_is_saved_in_full_but_not_loaded_into(tmp_path):
    wide = torch.arange(3.0).expand(2, 3)
    zckpt.save(tmp_path / "c", {"w": wide})
    assert zckpt.open(tmp_path / "c")["w"][...].tolist() == wide.tolist()
    with pytest.raises(TypeError, match="'w' is read-only, or broadcast"):
        zckpt.load(tmp_path / "c", {"w": wide})


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64, torch.int32])
def test_a_cast_rounds_as_torch_does(tmp_path, target):
    saved, loaded = torch.randn(1000) * 20, torch.empty(1000, dtype=target)
    zckpt.save(tmp_path / "c", {"w": saved})
    zckpt.load(tmp_path / "c", {"w": loaded}, cast=True)
    assert frozen(loaded) == frozen(saved.to(target))


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: zckpt.Shard(one, shape=[2], offset=[0])])
def test_autograd_notices_a_load(tmp_path, wrap):
    weight = nn.Parameter(torch.ones(2))
    zckpt.save(tmp_path / "c", {"w": weight})
    loss = (weight * weight).sum()
    zckpt.load(tmp_path / "c", {"w": wrap(weight)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_and_torch_values_are_loaded(tmp_path):
    values = {
        "dtype": torch.bfloat16,
        "device": torch.device("cuda:1"),
        "size": torch.Size([2]),
        "v": torch.__version__,
    }
    with torch.inference_mode():
        saved, target = torch.ones(2), torch.zeros(2)
    zckpt.save(tmp_path / "c", values | {"w": saved})
    zckpt.load(tmp_path / "c", state := dict.fromkeys(values) | {"w": target})
    assert frozen(state) == frozen(values | {"w": saved})


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.empty(2, device="meta"), "meta tensor"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), "nested"),
        (lambda: torch.ones(2).as_subclass(Tagged), "subclass Tagged"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8), "qint8"),
        (lambda: torch.empty(2, dtype=torch.complex32), "complex32"),
        (nn.UninitializedParameter, "lazy module"),
    ],
)
def test_other_tensors_are_refused_by_name(tmp_path, make, cause):
    with pytest.raises(TypeError, match=f"'net/odd' is .*{cause}"):
        zckpt.save(tmp_path / "c", {"net": {"odd": make()}})
    assert list(tmp_path.iterdir()) == []
    zckpt.save(tmp_path / "c", {"net": {"first": torch.ones(1), "odd": torch.ones(2)}})
    with pytest.raises(TypeError, match=f"'net/odd' is .*{cause}"):
        zckpt.load(tmp_path / "c", state := {"net": {"first": torch.zeros(1), "odd": make()}})
    assert state["net"]["first"] == 0


def test_a_registered_subclass_is_saved_and_loaded_in_a_module(tmp_path):
    class Known(torch.Tensor):
        pass

    def module(fill):
        made = nn.Module()
        made.register_buffer("b", torch.full((2,), fill).as_subclass(Known))
        return made

    zckpt.register_type(
        Known,
        "tensors.Known",
        encode=lambda one: one.as_subclass(torch.Tensor),
        decode=lambda one: one.as_subclass(Known),
    )
    zckpt.save(tmp_path / "c", {"m": module(1)})
    zckpt.load(tmp_path / "c", state := {"m": module(0)})
    assert (type(state["m"].b), state["m"].b.tolist()) == (Known, [1, 1])
