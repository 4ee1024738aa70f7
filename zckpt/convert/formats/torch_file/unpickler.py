"""Unpickle the state in a file from `torch.save`, in any protocol, and leave its tensors in the file.

torch's restricted reader knows only protocol 2, and needs every storage in memory. This one keeps to the same rules,
unless the pickle is trusted:

| A pickle may | Only |
|---|---|
| Name, and call | What `torch.load(weights_only=True)` allows, and the caller's stand-ins |
| Set the state of | An object of one of those classes |
| Put items into | A plain dict, list or set, or a stand-in |
| Pass keywords to | A stand-in |

Real code never gets a stand-in either. The result of a call that would give it one is itself a stand-in.
"""

import _compat_pickle
import ast
import pickle
import re
from collections.abc import Callable
from typing import IO, Any

from zckpt.convert.formats.torch_file import tensors
from zckpt.convert.formats.torch_file.pending import DICTS, Pending, made_real, made_stored
from zckpt.convert.formats.torch_file.pickles import untrusted
from zckpt.convert.formats.torch_file.stand_ins import StandIn, StandIns, first_stand_in
from zckpt.errors import CheckpointError

# Protocol 0 has only text for a persistent id, so it holds the `str` of torch's tuple.
_STORAGE_AS_TEXT = re.compile(r"\('storage', <class '(?P<module>[\w.]+)\.(?P<name>\w+)'>, (?P<rest>[^()]{0,200})\)")
_MOVED_MODULES = {"torch.tensor": "torch._tensor"}
_CONTAINERS = (*DICTS, list, set)

# The unpickler that is written in Python. The one in C has no hook for calls, and allocates a table as large as any
# index that it reads.
_Base: Any = pickle._Unpickler


class Unpickler(_Base):  # type: ignore[misc]
    """`place` names the pickle in errors. `find_storage` gets the fields of a storage's id, its type first."""

    def __init__(
        self,
        file: IO[bytes],
        place: str,
        find_storage: Callable[..., object],
        *,
        trusted: bool,
        stand_ins: StandIns | None = None,
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self._place = place
        self._find_storage = find_storage
        self._trusted = trusted
        self._stand_ins = stand_ins
        self._allowed = tensors.allowed_globals()
        self._allowed_ids = set(map(id, self._allowed.values()))
        #: The stand-ins that the pickle has named, by their ids.
        self._inert: dict[int, object] = {}
        self._rebuilder = tensors.Rebuilder()

    def load(self) -> Any:
        """The next value in the file, with a `Stored` for each ordinary tensor."""
        try:
            value = super().load()
            if self._stand_ins is None:  # a reader that brings stand-ins cuts its tensors up while they are in the file
                self._rebuilder.follow_real_storages()
            return made_stored(value)
        finally:
            tensors.finish_load()

    def find_class(self, module: str, name: str) -> Any:
        """Storage types are torch's whatever the stand-ins say, since they tell how long a storage is."""
        if self.proto < 3:  # these have the names of Python 2
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
            module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        module = _MOVED_MODULES.get(module, module)
        full_name = f"{module}.{name}"
        allowed = self._allowed.get(full_name)
        if self._stand_ins is not None and not tensors.is_storage_type(allowed):
            inert = self._stand_ins(full_name)
            if inert is not None:
                self._inert[id(inert)] = inert
                return inert
        if allowed is not None:
            return allowed
        if not self._trusted:
            raise untrusted(self._place, full_name)
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"{self._place} holds a pickle that needs {full_name!r:.200}, which cannot be imported: {error}. "
                "Make it importable, or leave out trust_pickle to read only the entries that need no trust."
            ) from error

    def persistent_load(self, pid: Any) -> Any:
        """A storage. The old format also has an id for each class of module, with its source beside it."""
        if isinstance(pid, str):
            pid = self._parsed_id(pid)
        kind, *fields = pid
        if kind == "module":
            return fields[0]
        if kind != "storage":
            raise ValueError(f"its pickle refers to a {kind!r:.80}, where only a storage can be")
        return self._find_storage(*fields)

    def _parsed_id(self, text: str) -> tuple[Any, ...]:
        match = _STORAGE_AS_TEXT.fullmatch(text)
        if match is None:
            raise ValueError(f"its pickle refers to {text!r:.80}, where only a storage can be")
        return "storage", self.find_class(match["module"], match["name"]), *ast.literal_eval(match["rest"])

    def _require(self, is_allowed: bool) -> None:
        if not (is_allowed or self._trusted):
            raise untrusted(self._place, None)

    def _for_code_of(self, code: object, value: Any) -> Any:
        """A value as the class or function that is about to get it can use it. Raises if that may not run."""
        if id(code) in self._inert:
            # A recording can wait, since the last pass looks into it.
            is_recorded = isinstance(code, type) and issubclass(code, StandIn)
            return value if is_recorded else made_stored(value)
        self._require(id(code) in self._allowed_ids)
        needed = self._needing_trust(value)
        if needed is not None:
            raise untrusted(self._place, needed.name)
        return made_real(value)

    def _needing_trust(self, value: Any) -> type[StandIn] | None:
        """A stand-in that keeps a value from real code."""
        if self._trusted or not self._inert:
            return None
        return first_stand_in(value)

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        if isinstance(function, StandIn):  # a method or a nested class, which a pickle reaches through `getattr`
            return type(function)(function, *arguments)
        if id(function) in self._inert:
            return function(*self._for_code_of(function, arguments))
        self._require(id(function) in self._allowed_ids)
        if any(function is container for container in _CONTAINERS):
            return function(*arguments)
        pending = self._rebuilder.ordinary_tensor(function, arguments)
        if pending is not None:
            return pending
        needed = self._needing_trust(arguments)
        if needed is not None:  # as for a tensor of a subclass
            return needed()
        return tensors.call_for_real(function, arguments)

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _instantiate(self, cls: Any, arguments: list[Any]) -> None:
        """For INST and OBJ, with which Python 2 made objects of its old classes."""
        self._require(id(cls) in self._inert)
        super()._instantiate(cls, self._for_code_of(cls, arguments))

    def _new_object(self) -> None:
        self.stack.append({})
        self._new_object_with_keywords()

    def _new_object_with_keywords(self) -> None:
        cls, arguments, keywords = self.stack[-3:]
        if isinstance(cls, StandIn):
            self.stack[-3:] = [self._call(cls, (*arguments, keywords))]
            return
        # torch's reader has no opcode for keywords, and some of the classes that it allows take an address as one.
        self._require(id(cls) in self._inert or (type(keywords) is dict and not keywords))
        arguments, keywords = self._for_code_of(cls, (arguments, keywords))
        self.stack[-3:] = [tensors.noted(cls, cls.__new__(cls, *arguments, **keywords))]

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, Pending):
            target.stored = None  # the state may give it other elements
            target = target.real()
        if type(target) in DICTS:  # a state_dict's `_metadata`
            vars(target).update(made_real(state))
            self.stack.pop()
            return
        self.stack[-2:] = [target, self._for_code_of(type(target), state)]
        super().load_build()

    def _before_filling(self, target: object, plain: tuple[type, ...], first_item: int) -> None:
        """`plain` are the classes that the opcode is meant for. The items lie on the stack from `first_item` on."""
        if type(target) not in plain:
            self._require(id(type(target)) in self._inert)
            self.stack[first_item:] = self._for_code_of(type(target), self.stack[first_item:])

    def _append(self) -> None:
        self._before_filling(self.stack[-2], (list,), -1)
        super().load_append()

    def _set_item(self) -> None:
        self._before_filling(self.stack[-3], DICTS, -2)
        super().load_setitem()

    def _appends(self) -> None:
        self._before_filling(self.metastack[-1][-1], (list,), 0)
        super().load_appends()

    def _set_items(self) -> None:
        self._before_filling(self.metastack[-1][-1], DICTS, 0)
        super().load_setitems()

    def _add_items(self) -> None:
        self._before_filling(self.metastack[-1][-1], (set,), 0)
        super().load_additems()

    def get_extension(self, code: int) -> None:
        """An extension code may come out of a cache, and so pass `find_class` by."""
        self._require(False)
        super().get_extension(code)

    dispatch = _Base.dispatch | {
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new_object,
        pickle.NEWOBJ_EX[0]: _new_object_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.APPEND[0]: _append,
        pickle.SETITEM[0]: _set_item,
        pickle.APPENDS[0]: _appends,
        pickle.SETITEMS[0]: _set_items,
        pickle.ADDITEMS[0]: _add_items,
    }
