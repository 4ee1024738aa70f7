"""Loads on another layout, flat saves, and the offline reshard; all of the GPT-2 state."""

import math

import zckpt
from benchmarks import peers, workloads
from benchmarks.harness import Samples, Settings, gathered, in_turn, once, remove, run, table
from benchmarks.save_load import loads, report
from benchmarks.workloads import State


def _save_rows(rank: int, settings: Settings) -> None:
    state = State(workloads.gpt2())
    for saver, *_ in peers.ours_and_dcp():
        saver.save(settings.folder / saver.name, state)


def _load_as(rank: int, settings: Settings, axis: int) -> str:
    state, samples = State(workloads.gpt2(), axis), Samples()
    for round_ in range(settings.rounds):
        for team in in_turn(peers.ours_and_dcp(), round_):
            for peer in team:
                loads(samples, peer, settings.folder / team[0].name, state, check=round_ == 0)
    touched = sum(gathered(zckpt.load(settings.folder / "zckpt", state.tensors, reshard=True, dry_run=True).bytes))
    share = touched / workloads.nbytes(state.shapes)
    return f"{report(samples, ('cold', 'warm'))}\n\nThe blocks that zckpt touches hold {share:.2f}x the bytes needed."


def reshard(settings: Settings) -> str:
    """Saved by rows on 2 ranks, loaded by rows on 3."""
    run(2, _save_rows, settings)
    return run(3, _load_as, settings, 0)


def columns(settings: Settings) -> str:
    """Saved by rows on 2 ranks, loaded by columns on 2."""
    run(2, _save_rows, settings)
    return run(2, _load_as, settings, 1)


def _offline(rank: int, settings: Settings) -> str:
    shapes, samples = workloads.gpt2(), Samples()
    states = {"FSDP2 save": State(shapes).tensors, "Flat ZeRO save": workloads.flat_zero(shapes)}
    old, new = settings.folder / "old", settings.folder / "new"
    sent = {}
    for round_ in range(settings.rounds):
        for name in in_turn(list(states), round_):
            sent[name] = samples.measure(name, lambda name=name: zckpt.save(old, states[name])).bytes_exchanged
            if name == "FSDP2 save":
                for label, rechunk in (("Offline reshard to 3", False), ("With rechunk=True", True)):
                    samples.measure(label, lambda r=rechunk: rank or zckpt.reshard(old, new, world_size=3, rechunk=r))
                    once(lambda: remove(new))
            once(lambda: remove(old))
    rows = [
        [
            name,
            samples.spread(name),
            samples.ratio(name, "FSDP2 save"),
            samples.peak(name),
            math.ceil(sent.get(name, 0) / 1e6),
        ]
        for name in samples.rounds
    ]
    return table(["", "Seconds", "x FSDP2 save", "Extra MiB", "MB sent between ranks"], rows)


def offline(settings: Settings) -> str:
    """A flat ZeRO save and the offline reshard, beside the FSDP2 save of the same bytes."""
    return run(2, _offline, settings)
