"""What the soak holds zckpt to: the journal's promises, and the files on the disks."""

import collections
import json
import tempfile
from pathlib import Path

import zckpt
from benchmarks.soak import require
from tests.cluster.local_tier.soak_job import digest, share_of, values


class History:
    """What a restore of one run may give, by what its jobs were told."""

    def __init__(self):
        #: The newest step that must not be lost.
        self.floor = 0
        #: The saves, as (step, branch), that have been begun and not rolled back or replaced.
        self.possible = set()
        #: Whether a failure has happened since the copies were last known to be whole.
        self.is_exposed = True

    def follow(self, events, size):
        """Check and take in one life's journal. Ranks repeat one another, and a slow one may do so late."""
        seen, restores, restored, repairs = set(), collections.Counter(), None, 0
        for event in events:
            kind = event["event"]
            if kind == "repaired":  # a repair that a death cuts short only warns, so all ranks must have come through
                repairs += 1
                key = kind, repairs
            elif kind == "restored":
                self._check_values(event, size)
                restores[event["rank"]] += 1
                key = kind, restores[event["rank"]], str(event["stamp"])
            else:
                key = kind, event.get("step"), event.get("branch")
            if key in seen:
                continue
            seen.add(key)
            if kind == "restored":
                require(sum(one[:2] == key[:2] for one in seen) == 1, "the ranks restored different steps")
                restored = event["step"]
                self._check_step(event)
            elif kind == "repaired" and restored and repairs == size:
                self.is_exposed = False
            elif kind == "saving":
                self.possible.add((event["step"], event["branch"]))
            elif kind in ("acknowledged", "rolled back"):
                self._settle(event["step"], event["branch"], is_rollback=kind == "rolled back")
            elif kind == "rolling back":
                self.floor = event["step"]

    def _settle(self, step, branch, *, is_rollback=False):
        """From now on no earlier step may come back, nor this or a later one of an older branch."""
        self.floor, self.is_exposed = step, False
        self.possible = {one for one in self.possible if one[0] < step or one[1] >= branch}
        if is_rollback:
            self.possible = {one for one in self.possible if one[0] <= step}

    def _check_step(self, event):
        step = event["step"] or 0
        require(step >= self.floor, f"step {self.floor} was lost: the restore gave {step}, with {event['warnings']}")
        if step:
            require(tuple(event["stamp"]) in self.possible, f"the abandoned save {event['stamp']} came back")

    def _check_values(self, event, size):
        if event["step"] is None:
            return
        stamp, rank = event["stamp"], event["rank"]
        require(stamp[0] == event["step"], f"step {event['step']} holds the save {stamp}")
        require(event["digest"] == digest(share_of(values(*stamp), rank, size)), f"rank {rank} got mixed values")
        own = [*stamp, rank] if event["saved_on"] == size else None
        require(event["own"] == own, f"rank {rank} got the per-rank value {event['own']} with the save {stamp}")


def stamp_of(path):
    """The step and branch of an ordinary checkpoint, which must be whole and right."""
    problems = zckpt.verify(path).problems
    require(not problems, f"{path} is damaged: {problems}")
    found = zckpt.open(path)
    stamp = tuple(found.state["stamp"])
    expected = values(*stamp)
    require(digest({name: found[name][...] for name in expected}) == digest(expected), f"{path} has mixed values")
    return stamp


def steps_in(directory):
    """The stamps of the steps in a run's directory, ascending."""
    return [stamp_of(path) for path in sorted(directory.glob("step_????????"))]


def require_two_copies(folders, history):
    """Some step that would do for a restore must be an ordinary checkpoint, from files that two nodes agree on."""
    by_id = collections.defaultdict(list)
    for manifest in (path for folder in folders for path in folder.glob("step_????????/manifest.json")):
        try:
            by_id[json.loads(manifest.read_bytes())["id"]].append(manifest.parent)
        except (ValueError, KeyError):
            continue  # damaged
    for parts in by_id.values():
        copies = collections.Counter(
            (path.relative_to(part), path.read_bytes()) for part in parts for path in part.rglob("*") if path.is_file()
        )
        with tempfile.TemporaryDirectory() as whole:
            for (key, contents), count in copies.items():
                if count >= 2:
                    (whole / key).parent.mkdir(parents=True, exist_ok=True)
                    (whole / key).write_bytes(contents)
            if Path(whole, "manifest.json").exists() and zckpt.verify(whole).ok:
                stamp = stamp_of(whole)
                if stamp[0] >= history.floor and stamp in history.possible:
                    return
    require(False, f"no step from {history.floor} on has two intact copies of each file")
