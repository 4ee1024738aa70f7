"""Rewrite a pickle in protocol 2, the only one that torch's restricted reader knows in full.

The pickle is loaded with a stand-in for every class and function that it names. Nothing is imported or run: a stand-in
only records what it is called with and what is put into the result. Dumping the stand-ins writes the same calls again.
What the new pickle may do is then for `torch.load` to decide, as with any other file.
"""

import ast
import copyreg
import io
import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

# Protocol 0 has only text for a persistent id, so it holds the `str` of torch's tuple.
_STORAGE_AS_TEXT = re.compile(r"\('storage', <class '(?P<module>[\w.]+)\.(?P<name>\w+)'>, (?P<rest>[^()]{0,200})\)")


def must_rewrite(head: bytes, *, trusted: bool) -> bool:
    """Whether `torch.load` needs help with a pickle that begins with these bytes."""
    if trusted:  # then it reads all but the storages of protocol 0, and neither 0 nor 1 begins with its number
        return not head.startswith(pickle.PROTO)
    return not head.startswith(pickle.PROTO + b"\x02")


def rewrite(file: IO[bytes]) -> bytes:
    """The next pickle in a file, in protocol 2."""
    recorded = _Recorder(file, encoding="utf-8").load()
    result = io.BytesIO()
    _Replayer(result, protocol=2).dump(recorded)
    return result.getvalue()


class _Global(type):
    """Stands for a class or a function. It is a class itself, since a pickle can also ask it for `__new__`."""

    #: The module and the name, as the opcode GLOBAL gives them.
    lines: bytes

    def __call__(cls, *arguments: object) -> Any:
        result = cls.__new__(cls, *arguments)  # type: ignore[call-overload]
        result.recipe = (cls, arguments)
        return result


class _Result:
    """Stands for what a `_Global` returns."""

    recipe: tuple[object, tuple[object, ...]]
    state: object
    elements: list[object]
    entries: list[tuple[object, object]]

    def __new__(cls, *arguments: object) -> "_Result":
        result = super().__new__(cls)
        result.recipe = (copyreg.__newobj__, (cls, *arguments))  # type: ignore[attr-defined]
        result.state = None
        result.elements = []
        result.entries = []
        return result

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries.append((key, value))

    def append(self, element: object) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[object]) -> None:
        self.elements.extend(elements)

    def __reduce__(self) -> tuple[Any, ...]:
        return *self.recipe, self.state, iter(self.elements), iter(self.entries)


@dataclass(frozen=True, eq=False)
class _Persistent:
    """Stands for a storage, which lies outside the pickle."""

    id: object


class _Recorder(pickle._Unpickler):
    """The unpickler that is written in Python: the one in C allocates a table as large as any index that it reads."""

    def find_class(self, module: str, name: str) -> _Global:
        return _Global("StandIn", (_Result,), {"lines": f"{module}\n{name}\n".encode()})

    def persistent_load(self, pid: Any) -> _Persistent:
        if isinstance(pid, str) and (match := _STORAGE_AS_TEXT.fullmatch(pid)):
            pid = ("storage", self.find_class(match["module"], match["name"]), *ast.literal_eval(match["rest"]))
        return _Persistent(pid)


class _Replayer(pickle._Pickler):
    """The pickler that is written in Python: only it lets a class be written without being imported."""

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if isinstance(obj, _Global):
            self.write(pickle.GLOBAL + obj.lines)  # type: ignore[attr-defined]
        else:
            super().save_global(obj, name)  # type: ignore[misc]

    def persistent_id(self, obj: Any) -> object:
        return obj.id if isinstance(obj, _Persistent) else None
