"""Layers that customize how they are saved or loaded."""

import fractions

import torch
from torch import nn

from tests.torch.differential.layers import WIDTH, Pair, linear

# Edits of a state dict. Each works as a `state_dict` hook, as a load hook, and inside an override.


def swap(entries, prefix):
    entries[prefix + "a.weight"], entries[prefix + "b.weight"] = (
        entries[prefix + "b.weight"],
        entries[prefix + "a.weight"],
    )


def halve(entries, prefix):
    entries[prefix + "a.weight"] = entries[prefix + "a.weight"] / 2


def halve_in_place(entries, prefix):
    entries[prefix + "a.weight"].detach().div_(2)


def transpose(entries, prefix):
    entries[prefix + "a.weight"] = entries[prefix + "a.weight"].t()


def copy(entries, prefix):
    entries[prefix + "a.weight"] = entries[prefix + "a.weight"].detach().clone()


def cast(entries, prefix):
    entries[prefix + "a.weight"] = entries[prefix + "a.weight"].to(torch.float16)


def chunk(entries, prefix):
    entries[prefix + "top"], entries[prefix + "bottom"] = entries.pop(prefix + "a.weight").chunk(2)


def unchunk(entries, prefix):
    entries[prefix + "a.weight"] = torch.cat([entries.pop(prefix + "top"), entries.pop(prefix + "bottom")])


def concatenate(entries, prefix):
    entries[prefix + "both"] = torch.cat([entries.pop(prefix + "a.weight"), entries.pop(prefix + "b.weight")])


def split(entries, prefix):
    if prefix + "both" in entries:
        entries[prefix + "a.weight"], entries[prefix + "b.weight"] = entries.pop(prefix + "both").chunk(2)


def rename(entries, prefix):
    """From the names of `renamed_pair`."""
    for old, new in (("0.weight", "a.weight"), ("0.bias", "a.bias"), ("2.weight", "b.weight"), ("2.bias", "b.bias")):
        if prefix + old in entries:
            entries[prefix + new] = entries.pop(prefix + old)


def add_bias(entries, prefix):
    entries.setdefault(prefix + "bias", torch.ones(WIDTH))


def drop_bias(entries, prefix):
    entries.pop(prefix + "bias", None)


def hooked(module, *, on_save=None, on_load=None):
    if on_save:
        module.register_state_dict_post_hook(lambda _, entries, prefix, metadata: on_save(entries, prefix))
    if on_load:
        module.register_load_state_dict_pre_hook(lambda _, entries, prefix, *rest: on_load(entries, prefix))
    return module


class Versioned(Pair):
    """Version 2 of a pair, which migrates what version 1 saved."""

    _version = 2

    def __init__(self, migrate):
        super().__init__()
        self.migrate = migrate

    def _load_from_state_dict(self, entries, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            self.migrate(entries, prefix)
        super()._load_from_state_dict(entries, prefix, metadata, *rest)


class Blending(Pair):
    """Its load depends on the values that it had before."""

    def _load_from_state_dict(self, entries, prefix, *rest):
        entries[prefix + "a.bias"] = (entries[prefix + "a.bias"] + self.a.bias.detach()) / 2
        super()._load_from_state_dict(entries, prefix, *rest)


class Growing(nn.Linear):
    """A buffer gains a row in each step, so a load must resize it."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("seen", torch.zeros(0, WIDTH))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach()[:1]])
        return super().forward(x) + self.seen.mean(0)

    def _load_from_state_dict(self, entries, prefix, *rest):
        self.seen = self.seen.new_empty(entries[prefix + "seen"].shape)
        super()._load_from_state_dict(entries, prefix, *rest)


class Caching(nn.Linear):
    """A hook computes an unsaved buffer from a saved one, after the load."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("angles", torch.rand(WIDTH))
        self.register_buffer("cosines", self.angles.cos(), persistent=False)
        self.register_load_state_dict_post_hook(self.refresh)

    @staticmethod
    def refresh(module, incompatible_keys):
        module.cosines = module.angles.cos()

    def forward(self, x):
        return super().forward(x) * self.cosines


def forgiving():
    """The bias is not saved, and a hook excuses its absence."""

    def forgive(module, incompatible_keys):
        incompatible_keys.missing_keys[:] = [key for key in incompatible_keys.missing_keys if ".bias" not in key]

    module = hooked(linear(), on_save=drop_bias)
    module.register_load_state_dict_post_hook(forgive)
    return module


class Remembering(nn.Linear):
    """Has extra state, which `remember(old state, batch)` replaces in each step."""

    def __init__(self, remember):
        super().__init__(WIDTH, WIDTH)
        self.memory, self.remember = None, remember

    def forward(self, x):
        self.memory = self.remember(self.memory, x.detach())
        return super().forward(x)

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def remember_rows(old, batch):
    return batch[0].clone() if old is None else torch.cat([old, batch[0]])


def remember_history(old, batch):
    old = old or {"calls": 0, "history": []}
    return {"calls": old["calls"] + 1, "history": [*old["history"], (batch.sum(), "sum")]}


HOOKED_LAYERS = {
    "swaps on load": lambda: hooked(Pair(), on_load=swap),
    "swaps both ways": lambda: hooked(Pair(), on_save=swap, on_load=swap),
    "swaps on save": lambda: hooked(Pair(), on_save=swap),
    "halves on load": lambda: hooked(Pair(), on_load=halve),
    "halves in place on load": lambda: hooked(Pair(), on_load=halve_in_place),
    "transposes both ways": lambda: hooked(Pair(), on_save=transpose, on_load=transpose),
    "transposes on save": lambda: hooked(Pair(), on_save=transpose),
    "copies on save": lambda: hooked(Pair(), on_save=copy),
    "casts on save": lambda: hooked(Pair(), on_save=cast),
    "chunks": lambda: hooked(Pair(), on_save=chunk, on_load=unchunk),
    "concatenates": lambda: hooked(Pair(), on_save=concatenate, on_load=split),
    "splits on load": lambda: hooked(Pair(), on_load=split),
    "renames on load": lambda: hooked(Pair(), on_load=rename),
    "adds a bias on load": lambda: hooked(linear(), on_load=add_bias),
    "drops a bias on load": lambda: hooked(linear(bias=False), on_load=drop_bias),
    "version 2 swaps": lambda: Versioned(swap),
    "version 2 halves": lambda: Versioned(halve),
    "blending": Blending,
    "growing": Growing,
    "caching": Caching,
    "forgiving": forgiving,
    "extra tensor": lambda: Remembering(remember_rows),
    "extra dict": lambda: Remembering(remember_history),
    "extra object": lambda: Remembering(lambda old, batch: (old or 0) + fractions.Fraction(1, 3)),
}


# Whole models. torch calls `load_state_dict` only on the outermost module.


class Negating(nn.Sequential):
    """Overrides both public methods, and stores its weights negated."""

    def state_dict(self, *args, **kwargs):
        entries = super().state_dict(*args, **kwargs)
        return entries if kwargs.get("prefix") else self._negated(entries)

    def load_state_dict(self, entries, strict=True):
        return super().load_state_dict(self._negated(entries), strict)

    @staticmethod
    def _negated(entries):
        negated = entries.copy()
        negated._metadata = getattr(entries, "_metadata", None)
        negated.update({key: -value for key, value in entries.items() if key.endswith(".weight")})
        return negated


class Counting(nn.Sequential):
    """Saves an entry that is no tensor, through overrides of both public methods."""

    memory = 0

    def forward(self, x):
        self.memory += 1
        return super().forward(x) * (1 + self.memory / 8)

    def state_dict(self, **nested):
        entries = super().state_dict(**nested)
        if not nested.get("prefix"):
            entries["calls"] = self.memory
        return entries

    def load_state_dict(self, entries, strict=True):
        self.memory = entries.pop("calls")
        return super().load_state_dict(entries, strict)


MODELS = {"plain": nn.Sequential, "negating": Negating, "counting": Counting}
