"""Record a program's system calls, and rebuild what a disk may hold if the power fails after any of them.

The model promises no more than POSIX does. A file's bytes last once the file is synced. A change to a folder lasts
once that folder is synced; until then it may or may not, whatever became of the changes around it. A rename is
atomic, and lasts once its target's folder is synced.
"""

import itertools
import os
import random
import stat
from dataclasses import dataclass
from pathlib import Path

from tests.support.disk import SYNCS, Disk


@dataclass(frozen=True)
class Change:
    """Entries that appear or go at once: (folder, name, node or None). The last is the one that a sync secures."""

    entries: tuple


@dataclass(frozen=True)
class Sync:
    node: int
    content: bytes | None
    path: str


class Recorder(Disk):
    """Finds out what each call did by looking at the tree, so it needs to know none of them but the syncs."""

    def __init__(self, root):
        super().__init__(root)
        self._nodes, self._numbers = {}, itertools.count()
        self.folders = set()
        self._entries, self._paths_of = self._scan()
        self._first = dict(self._entries)
        self._first_contents = {
            node: Path(path).read_bytes() for node, path in self._paths_of.items() if node not in self.folders
        }
        self.events = []

    def _scan(self):
        entries, paths, nodes = {}, {}, {}

        def visit(path):
            status = os.lstat(path)
            if status.st_ino not in nodes:  # the inode of a deleted file is used again, so number them afresh
                nodes[status.st_ino] = self._nodes.get(status.st_ino, next(self._numbers))
            node = nodes[status.st_ino]
            paths[node] = path
            if stat.S_ISDIR(status.st_mode):
                self.folders.add(node)
                entries.update({(node, name): visit(f"{path}/{name}") for name in os.listdir(path)})
            return node

        self.top = visit(self.root)
        self._nodes = nodes
        return entries, paths

    def handle(self, call, perform):
        result = perform()
        if call.name in SYNCS:
            node = self._nodes[os.fstat(call.args[0]).st_ino]
            content = None if node in self.folders else Path(self._paths_of[node]).read_bytes()
            self.events.append(Sync(node, content, os.path.relpath(call.path, self.root)))
        elif call.name not in ("write", "close", "listdir", "scandir"):
            before, (self._entries, self._paths_of) = self._entries, self._scan()
            changed = [
                (*key, self._entries.get(key))
                for key in sorted(before.keys() | self._entries.keys())
                if before.get(key) != self._entries.get(key)
            ]
            if changed:
                target = self._paths_of_target(call)
                changed.sort(key=lambda entry: f"{self._paths_of.get(entry[0])}/{entry[1]}" == target)
                self.events.append(Change(tuple(changed)))
        return result

    @staticmethod
    def _paths_of_target(call):
        return os.fsdecode(call.args[1]) if call.name in ("rename", "replace", "exchange") else call.path

    def outcomes(self, count, without=()):
        """Trees that the disk may hold after `count` events, had the syncs at the places `without` not been made."""
        contents, lasting, doubtful = dict(self._first_contents), set(), []
        for at, event in enumerate(self.events[:count]):
            if isinstance(event, Change):
                doubtful.append(at)
            elif at not in without:
                contents[event.node] = event.content
                lasting.update(one for one in doubtful if self.events[one].entries[-1][0] == event.node)
                doubtful = [one for one in doubtful if one not in lasting]
        chance = random.Random(count)
        lucky = [[], doubtful, *([one] for one in doubtful), *(set(doubtful) - {one} for one in doubtful)]
        lucky += [[one for one in doubtful if chance.random() < 0.5] for _ in range(4)]
        return {self._tree(sorted({*lasting, *some}), contents) for some in lucky}

    def _tree(self, changes, contents):
        """Sorted pairs of a path and its bytes, which are None for a folder."""
        entries = dict(self._first)
        for at in changes:
            placed = {node for _, _, node in self.events[at].entries} & self.folders
            entries = {key: node for key, node in entries.items() if node not in placed}  # a folder has one name
            entries.update({(folder, name): node for folder, name, node in self.events[at].entries})

        def walk(parent, prefix):
            for (folder, name), node in entries.items():
                if folder == parent and node is not None:
                    yield prefix + name, None if node in self.folders else contents.get(node, b"")
                    yield from walk(node, f"{prefix}{name}/")

        return tuple(sorted(walk(self.top, "")))


def build(tree, folder):
    folder.mkdir()
    for path, content in tree:
        if content is None:
            (folder / path).mkdir()
        else:
            (folder / path).write_bytes(content)
