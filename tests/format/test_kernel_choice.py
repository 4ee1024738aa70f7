"""The choice among the SHA-256 kernels, on stand-ins for processors that this machine is not."""

import hashlib
import sys
import types

import pytest

from zckpt.format import digests
from zckpt.format.hashes import choice


def choose_on(monkeypatch, *, narrow=None, wide=None, wrong=None):
    """`narrow` and `wide` are the time that a kernel takes for 16 blocks, where hashlib takes 100; None if missing."""
    clock = types.SimpleNamespace(now=0)
    by_hashlib = choice._by_hashlib

    def timed_hashlib(data, block):
        clock.now += 100
        return by_hashlib(data, block)

    def compiled(data, block, wide_from, copy=None):
        kernel, seconds = ("wide", wide) if wide_from == choice.ONLY_WIDE else ("narrow", narrow)
        assert seconds is not None, f"the {kernel} kernel would be an illegal instruction"
        clock.now += seconds
        found = [hashlib.sha256(data[at : at + block]).digest() for at in range(0, len(data), block)]
        if kernel == wrong:
            found[15] = found[14]
        if copy is not None:
            copy[:] = data
        return b"".join(found)

    module = types.SimpleNamespace(HAS_NARROW=narrow is not None, HAS_WIDE=wide is not None, digests=compiled)
    monkeypatch.setitem(sys.modules, "zckpt.format._sha256", module)
    monkeypatch.setattr(choice, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(choice, "_by_hashlib", timed_hashlib)
    kernels = choice.choose_kernels()
    return kernels and (kernels.wide_from, kernels.fewest_blocks)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"narrow": 50}, (choice.ONLY_NARROW, 0)),
        ({"narrow": 50, "wide": 25}, (9, 0)),
        ({"narrow": 50, "wide": 48}, (choice.ONLY_NARROW, 0)),
        ({"narrow": 50, "wide": 70}, (choice.ONLY_NARROW, 0)),
        ({"narrow": 0, "wide": 0}, (choice.ONLY_NARROW, 0)),
        ({"wide": 20}, (choice.ONLY_WIDE, 4)),
        ({"wide": 120}, None),
    ],
    ids=["no AVX-512", "twice as fast", "a tie", "slower", "a stopped clock", "no SHA", "no SHA, and slow"],
)
def test_the_wide_kernel_runs_only_for_as_many_blocks_as_make_it_faster(monkeypatch, times, expected):
    assert choose_on(monkeypatch, **times) == expected


@pytest.mark.parametrize(
    ("times", "wrong", "expected"),
    [
        ({"narrow": 50, "wide": 20}, "wide", (choice.ONLY_NARROW, 0)),
        ({"narrow": 50, "wide": 20}, "narrow", (choice.ONLY_WIDE, 4)),
        ({"narrow": 50}, "narrow", None),
    ],
)
def test_a_kernel_that_gives_a_wrong_digest_is_not_used(monkeypatch, times, wrong, expected):
    with pytest.warns(RuntimeWarning, match="wrong digests"):
        assert choose_on(monkeypatch, **times, wrong=wrong) == expected


@pytest.mark.parametrize("module", [None, types.SimpleNamespace(blocks=None)], ids=["not built", "an older build"])
def test_without_the_compiled_module_none_is_chosen(monkeypatch, module):
    monkeypatch.setitem(sys.modules, "zckpt.format._sha256", module)
    assert choice.choose_kernels() is None


def test_too_few_blocks_for_the_only_kernel_go_to_hashlib(monkeypatch):
    monkeypatch.setattr(digests, "KERNELS", choice.Kernels(lambda *_: bytes(32), choice.ONLY_WIDE, fewest_blocks=4))
    assert digests.sha256_blocks(memoryview(b"aaa"), 1) == [hashlib.sha256(b"a").hexdigest()] * 3
    assert digests.sha256_blocks(memoryview(b"aaaa"), 1) == ["0" * 64]
