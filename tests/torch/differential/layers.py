"""Layers made of torch's own parts. Each maps a batch of `WIDTH` features to another."""

import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune

WIDTH = 4


def linear(bias=True):
    return nn.Linear(WIDTH, WIDTH, bias=bias)


class Pair(nn.Module):
    """Two weights of one shape, so that nothing but their values tells them apart."""

    def __init__(self):
        super().__init__()
        self.a, self.b = linear(), linear()

    def forward(self, x):
        return self.b(self.a(x).tanh())


def renamed_pair():
    return nn.Sequential(linear(), nn.Tanh(), linear())


def bottleneck(width):
    return nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, WIDTH))


# Memory that is shared, or not in C order


def tied():
    pair = Pair()
    pair.b.weight = pair.a.weight
    return pair


def shared_module():
    pair = Pair()
    pair.b = pair.a
    return pair


def aliased():
    """Two parameters, each with its own gradient and moments, that are the same view."""
    pair = Pair()
    pair.b.weight = nn.Parameter(pair.a.weight.detach())
    return pair


def tied_by_transpose():
    pair = Pair()
    pair.b.weight = nn.Parameter(pair.a.weight.t())
    return pair


def views(first, second):
    """Both weights are parts of one tensor, taken with these indices."""
    pair, whole = Pair(), torch.randn(2 * WIDTH, 2 * WIDTH) / 2
    pair.a.weight, pair.b.weight = nn.Parameter(whole[first]), nn.Parameter(whole[second])
    return pair


def overlapping():
    return views((slice(0, 4), slice(0, 4)), (slice(2, 6), slice(1, 5)))


def interleaved():
    return views((slice(0, 4), slice(0, 8, 2)), (slice(0, 4), slice(1, 8, 2)))


def transposed():
    pair = Pair()
    pair.a.weight = nn.Parameter(pair.a.weight.detach().t())
    return pair


def convolution(memory_format=torch.contiguous_format):
    image = (2, 2, 2, 2) if memory_format is torch.channels_last_3d else (2, 2, 2)
    conv = (nn.Conv3d if len(image) == 4 else nn.Conv2d)(2, WIDTH, 2).to(memory_format=memory_format)
    return nn.Sequential(nn.Linear(WIDTH, 2 ** len(image)), nn.Unflatten(1, image), conv, nn.Flatten())


# Weights that are computed


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).t()


def pruned():
    return prune.random_unstructured(linear(), "weight", amount=0.5)


# Observers, whose buffers get their shapes from the data or from the checkpoint


def quantization_aware(version):
    """Version 0 has separate observers, and version 1 fused ones. Weights have a scale for each channel."""
    model = nn.Sequential(quantization.QuantStub(), linear(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model)


def observed():
    return nn.Sequential(linear(), quantization.PerChannelMinMaxObserver(ch_axis=1), quantization.MinMaxObserver())


# Other kinds of entries


class Assorted(nn.Module):
    """Buffers of many dtypes, and parameters that are scalar, empty, frozen or never used."""

    def __init__(self):
        super().__init__()
        self.inner = linear()
        self.gain, self.empty = nn.Parameter(torch.rand(())), nn.Parameter(torch.zeros(0, 3))
        self.unused = nn.Parameter(torch.rand(2))
        self.frozen = nn.Parameter(torch.rand(WIDTH), requires_grad=False)
        self.register_buffer("mask", torch.rand(WIDTH) < 0.7)
        self.register_buffer("codes", torch.randint(9, (3,), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(2).to(torch.float8_e4m3fn))
        self.register_buffer("absent", None)
        self.register_buffer("unsaved", torch.linspace(0, 1, WIDTH), persistent=False)

    def forward(self, x):
        self.codes += 1
        return self.inner(x) * self.gain * self.mask + self.frozen + self.unsaved


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.complex64))

    def forward(self, x):
        return (x.to(torch.complex64) @ self.weight).real.to(x.dtype)


class Recurrent(nn.GRU):
    """torch's recurrent layers keep a second list of their parameters."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x)[0]


LAYERS = {
    "pair": Pair,
    "renamed pair": renamed_pair,
    "linear": linear,
    "linear without bias": lambda: linear(bias=False),
    "narrow": lambda: bottleneck(2),
    "wide": lambda: bottleneck(6),
    "batch norm": lambda: nn.Sequential(linear(), nn.BatchNorm1d(WIDTH, momentum=None)),
    "dropout": lambda: nn.Sequential(linear(), nn.LayerNorm(WIDTH), nn.Dropout(0.25)),
    "tied": tied,
    "shared module": shared_module,
    "aliased": aliased,
    "tied by transpose": tied_by_transpose,
    "overlapping": overlapping,
    "interleaved": interleaved,
    "transposed": transposed,
    "convolution": convolution,
    "channels last": lambda: convolution(torch.channels_last),
    "channels last 3d": lambda: convolution(torch.channels_last_3d),
    "symmetric": lambda: parametrize.register_parametrization(linear(), "weight", Symmetric()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "old weight norm": lambda: nn.utils.weight_norm(linear()),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "pruned": pruned,
    "fake quantize": lambda: quantization_aware(0),
    "fused fake quantize": lambda: quantization_aware(1),
    "observed": observed,
    "assorted": Assorted,
    "complex": Complex,
    "recurrent": Recurrent,
}
