"""What the compiled modules are worth."""

import contextlib
from unittest import mock

from benchmarks import peers, workloads
from benchmarks.harness import Samples, Settings, in_turn, once, run, table
from benchmarks.workloads import State
from zckpt.engine.chunks import native
from zckpt.engine.chunks.writer import BLOCK_SIZE
from zckpt.format import digests
from zckpt.format.hashes.choice import ONLY_NARROW, WIDE_LANES

_HASHED_BYTES = 500 << 20


def _contenders() -> dict[str, list[tuple[object, str, object]]]:
    """Each has less of the compiled code than the one before, by these patches."""
    from zckpt.format._sha256 import HAS_NARROW

    kernels = digests.KERNELS
    found: dict[str, list[tuple[object, str, object]]] = {"As installed": []}
    if kernels.is_wide and HAS_NARROW:
        found["Without AVX-512"] = [(digests, "KERNELS", kernels._replace(wide_from=ONLY_NARROW))]
    found["Files read, not mapped"] = [(native.reader, "is_worth_mapping", lambda path: False)]
    found["Reads in Python"] = [(native, "reader", None)]
    found["Nothing compiled"] = [(native, "reader", None), (digests, "KERNELS", None)]
    return found


def _hashing(rank: int, settings: Settings) -> str:
    state, samples, ours, theirs = State(workloads.gpt2()), Samples(), peers.Zckpt(), peers.Dcp()
    for peer in (ours, theirs):
        peer.save(settings.folder / peer.name, state)
    contenders = _contenders()
    data = memoryview(bytearray(WIDE_LANES * BLOCK_SIZE))

    def hash_only() -> None:
        for _ in range(_HASHED_BYTES // len(data)):
            digests.sha256_blocks(data, BLOCK_SIZE)

    for round_ in range(settings.rounds):
        for name in in_turn(list(contenders), round_):
            with contextlib.ExitStack() as patches:
                for patch in contenders[name]:
                    patches.enter_context(mock.patch.object(*patch))
                samples.measure(f"{name}/core", lambda: once(hash_only))
                samples.measure(name, lambda: ours.load(settings.folder / ours.name, state))
        samples.measure("DCP", lambda: theirs.load(settings.folder / theirs.name, state))
    rates = {name: f"{_HASHED_BYTES / samples.median(f'{name}/core') / 1e9:.1f}" for name in contenders}
    names = (*contenders, "DCP")
    rows = [[name, rates.get(name, ""), samples.spread(name), samples.ratio(name, "DCP")] for name in names]
    kernel = "16 lanes of AVX-512" if digests.KERNELS.is_wide else "2 lanes of the SHA instructions"
    head = ["", "SHA-256 on one core, GB/s", "Load, warm, s", "x DCP"]
    return f"{table(head, rows)}\n\nThis processor hashes on {kernel}."


def sha256(settings: Settings) -> str:
    """A verified load of the GPT-2 state, with all of the compiled code and with less."""
    if digests.KERNELS is None or native.reader is None:
        return "The compiled modules were not built, or this processor cannot run them."
    return run(2, _hashing, settings)
