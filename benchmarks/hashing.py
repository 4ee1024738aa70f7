"""What the compiled SHA-256 is worth."""

from unittest import mock

from benchmarks import peers, workloads
from benchmarks.harness import Samples, Settings, in_turn, once, run, table
from benchmarks.workloads import State
from zckpt.engine.chunks import fetch
from zckpt.engine.chunks.writer import BLOCK_SIZE
from zckpt.format import digests

_HASHED_MIB = 500


def _hashing(rank: int, settings: Settings) -> str:
    state, samples, ours, theirs = State(workloads.gpt2()), Samples(), peers.Zckpt(), peers.Dcp()
    for peer in (ours, theirs):
        peer.save(settings.folder / peer.name, state)
    hashes = {"Compiled": digests.sha256_blocks, "hashlib": digests.sha256_singly}
    data = memoryview(bytearray(1 << 20))
    for round_ in range(settings.rounds):
        for name, blocks in in_turn(list(hashes.items()), round_):
            samples.measure(
                f"{name}/core", lambda f=blocks: once(lambda: [f(data, BLOCK_SIZE) for _ in range(_HASHED_MIB)])
            )
            with mock.patch.dict(fetch._HASHES, sha256=blocks):
                samples.measure(name, lambda: ours.load(settings.folder / ours.name, state))
        samples.measure("DCP", lambda: theirs.load(settings.folder / theirs.name, state))
    rates = {name: f"{(_HASHED_MIB << 20) / samples.median(f'{name}/core') / 1e9:.1f}" for name in hashes}
    rows = [[name, rates.get(name, ""), samples.spread(name), samples.ratio(name, "DCP")] for name in (*hashes, "DCP")]
    return table(["", "GB/s on one core", "Load, warm, s", "x DCP"], rows)


def sha256(settings: Settings) -> str:
    """A verified load of the GPT-2 state, with the compiled SHA-256 and with hashlib."""
    if digests.sha256_blocks is digests.sha256_singly:
        return "The compiled module was not built, or this processor cannot run it."
    return run(2, _hashing, settings)
