"""Durable saves and loads on 2 ranks, the contenders taking turns."""

from collections.abc import Callable

from benchmarks import peers, workloads
from benchmarks.harness import Samples, Settings, evict, in_turn, once, remove, run, table
from benchmarks.peers import Peer
from benchmarks.workloads import Shapes, State

Teams = Callable[[], list[list[Peer]]]


def loads(samples: Samples, peer: Peer, path: object, state: State, *, check: bool) -> None:
    for cache in ("cold", "warm"):
        if check:
            state.clear()
        if cache == "cold":
            once(lambda: evict(path))
        samples.measure(f"{peer.name}/{cache}", lambda: peer.load(path, state))
        if check:
            state.check()


def _contest(rank: int, settings: Settings, shapes: Shapes, axis: int | None, make_teams: Teams) -> Samples:
    state, samples, teams, path = State(shapes, axis), Samples(), make_teams(), settings.folder / "checkpoint"
    for round_ in range(settings.rounds):
        for team in in_turn(teams, round_):
            samples.measure(f"{team[0].name}/save", lambda team=team: team[0].save(path, state))
            for peer in team:
                loads(samples, peer, path, state, check=round_ == 0)
            once(lambda: remove(path))
    return samples


def report(samples: Samples, operations: tuple[str, ...] = ("save", "cold", "warm")) -> str:
    titles = {"save": "Durable save, s", "cold": "Load, cold, s", "warm": "Load, warm, s"}
    rows = []
    for name in dict.fromkeys(key.partition("/")[0] for key in samples.rounds):
        keys = [f"{name}/{operation}" for operation in operations]
        cells = [
            cell
            for key, operation in zip(keys, operations, strict=True)
            for cell in (
                (samples.spread(key), samples.ratio(key, f"DCP/{operation}")) if key in samples.rounds else ("", "")
            )
        ]
        rows.append([name, *cells, samples.peak(*filter(samples.rounds.__contains__, keys))])
    head = [title for operation in operations for title in (titles[operation], "x DCP")]
    return table(["", *head, "Extra MiB"], rows)


def gpt2(settings: Settings) -> str:
    """GPT-2 small with AdamW moments, against every peer."""
    samples = run(2, _contest, settings, workloads.gpt2(), 0, peers.everyone)
    to_raw = samples.ratio("zckpt/save", "raw file per rank/save")
    to_safetensors = samples.ratio("zckpt, fast/warm", "safetensors per rank/warm")
    floors = table(["Durable save, x raw file", "Fast load, warm, x safetensors"], [[to_raw, to_safetensors]])
    return f"{report(samples)}\n\n{floors}"


def small_tensors(settings: Settings) -> str:
    """20,000 tensors of 4 KiB."""
    return report(
        run(2, _contest, settings, workloads.uniform(20_000, (32, 32)), 0, lambda: peers.ours_and_dcp(packed=True))
    )


def large_tensor(settings: Settings) -> str:
    """One tensor of 4 GB."""
    return report(run(2, _contest, settings, workloads.uniform(1, (31_250, 32_000)), 0, peers.ours_and_dcp))


def replicated(settings: Settings) -> str:
    """The GPT-2 state whole on both ranks, as under DDP."""
    return report(run(2, _contest, settings, workloads.gpt2(), None, peers.ours_and_dcp))
