"""Records: objects that are saved as their fields.

As with pickle, the fields are what an instance really holds, so also what `__post_init__` has derived. They are put
back without running `__init__` or validators, which could change them a second time.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Collection
from typing import Any

from zckpt.format import labels
from zckpt.format.classes.secrets import withheld
from zckpt.format.labels import derives_from

Fields = dict[str, Any]
# zckpt's own dataclasses, such as PerRank, have their own rules.
_OWN_MODULES = ("zckpt.engine.", "zckpt.format.", "zckpt.convert.", "zckpt.torch.")


class Record:
    """How the instances of dataclasses are taken apart and put together. Subclasses do it for other kinds."""

    name = labels.DATACLASS
    #: Attributes that describe the running process. They are neither saved nor loaded.
    local: Collection[str] = ()

    def declared(self, cls: Any) -> list[str]:
        """The fields that the class says it has."""
        return [field.name for field in dataclasses.fields(cls)]

    def is_frozen(self, cls: Any) -> bool:
        """Whether an instance must not be changed."""
        return bool(cls.__dataclass_params__.frozen)

    def may_gain(self, cls: Any, name: str, *, is_blank: bool) -> bool:
        """Whether an instance that lacks a saved field can take it. A blank one has not been initialized."""
        return name in self.declared(cls) or (is_blank and hasattr(cls, "__post_init__") and _is_free(cls, name))

    def fields(self, value: Any) -> Fields:
        """What is saved of an instance, with its secrets marked."""
        return self.attributes(value)

    def attributes(self, value: Any) -> Fields:
        """The same, as the instance holds them."""
        cls, held = type(value), _held(value)
        found = {}
        for name in self.declared(cls):
            default = inspect.getattr_static(cls, name, dataclasses.MISSING)
            if name in held:
                found[name] = held[name]
            elif default is not dataclasses.MISSING and not hasattr(type(default), "__get__"):
                found[name] = default  # with init=False, a default stays in the class
        return {name: item for name, item in (found | held).items() if self._is_saved(cls, name)}

    def assign(self, value: Any, attributes: Fields) -> None:
        """Give an instance exactly these attributes. What it has cached from the former ones is dropped."""
        cls, held = type(value), _held(value)
        for name in held:
            if name not in attributes and name not in self.local and not name.startswith("__"):
                if name in _slots(cls):
                    object.__delattr__(value, name)
                else:
                    del vars(value)[name]
        for name, item in attributes.items():
            if name in held or item is not inspect.getattr_static(cls, name, dataclasses.MISSING):
                _put(value, name, item)

    def build(self, cls: Any, attributes: Fields, like: Any = None) -> Any:
        """A new instance. `like` is an existing one, from which it takes what is not saved."""
        value = object.__new__(cls)
        unsaved = dict.fromkeys(self.local) if like is None else _held(like)
        for name, item in unsaved.items():
            if like is not None or not hasattr(cls, name):
                _put(value, name, item)
        self.assign(value, attributes)
        return value

    def _is_saved(self, cls: type, name: str) -> bool:
        is_cached = isinstance(inspect.getattr_static(cls, name, None), functools.cached_property)
        return not (is_cached or name in self.local or name.startswith("__"))


class _NamedTuple(Record):
    name = labels.NAMED_TUPLE

    def declared(self, cls: Any) -> list[str]:
        return list(cls._fields)

    def is_frozen(self, cls: Any) -> bool:
        return True

    def may_gain(self, cls: Any, name: str, *, is_blank: bool) -> bool:
        return name in cls._fields

    def attributes(self, value: Any) -> Fields:
        return dict(zip(value._fields, value, strict=True))

    def build(self, cls: Any, attributes: Fields, like: Any = None) -> Any:
        return tuple.__new__(cls, [attributes[name] for name in cls._fields])


class _PydanticModel(Record):
    """Its fields, its extra fields and its private attributes, through the state that it gives to pickle."""

    name = labels.PYDANTIC

    def declared(self, cls: Any) -> list[str]:
        return list(cls.model_fields)

    def is_frozen(self, cls: Any) -> bool:
        return bool(cls.model_config.get("frozen"))

    def may_gain(self, cls: Any, name: str, *, is_blank: bool) -> bool:
        is_known = name in cls.model_fields or name in cls.__private_attributes__
        return is_known or cls.model_config.get("extra") == "allow"

    def fields(self, value: Any) -> Fields:
        found = self.attributes(value)
        excluded = [name for name, field in type(value).model_fields.items() if field.exclude and name in found]
        return found | {name: withheld(found[name]) for name in excluded}

    def attributes(self, value: Any) -> Fields:
        found = {name: item for name, item in vars(value).items() if self._is_saved(type(value), name)}
        return found | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})

    def assign(self, value: Any, attributes: Fields) -> None:
        cls = type(value)
        fields = {name: attributes[name] for name in cls.model_fields if name in attributes}
        private = {name: attributes[name] for name in cls.__private_attributes__ if name in attributes}
        extra = {name: item for name, item in attributes.items() if name not in fields and name not in private}
        allows_extra = cls.model_config.get("extra") == "allow"
        # What a validator or `model_post_init` has set past pydantic's checks is no extra field.
        derived = {name: extra.pop(name) for name in list(extra) if name in vars(value) or not allows_extra}
        changed = {name for name, item in fields.items() if not _is_default(item, cls.model_fields[name].default)}
        state = {
            "__dict__": fields | derived,
            "__pydantic_fields_set__": {*getattr(value, "__pydantic_fields_set__", ()), *changed, *extra},
            "__pydantic_extra__": extra if allows_extra else None,
            "__pydantic_private__": private if cls.__private_attributes__ else None,
        }
        value.__setstate__(state)

    def build(self, cls: Any, attributes: Fields, like: Any = None) -> Any:
        value = object.__new__(cls) if like is None else copy.copy(like)
        self.assign(value, attributes)
        return value


class _TransformersConfig(Record):
    """A model's config or a GenerationConfig. Either takes any attribute, and computes some that it declares."""

    name = labels.TRANSFORMERS
    local = (
        "_attn_implementation_internal",
        "_auto_class",
        "_commit_hash",
        "_experts_implementation_internal",
        "_original_object_hash",
        "distributed_config",
    )

    def declared(self, cls: Any) -> list[str]:
        return []

    def is_frozen(self, cls: Any) -> bool:
        return False

    def may_gain(self, cls: Any, name: str, *, is_blank: bool) -> bool:
        return name not in self.local and _is_free(cls, name)


class _TrainingArguments(Record):
    local = (
        "_n_gpu",
        "_setup_devices",
        "deepspeed_plugin",
        "distributed_state",
        "hf_deepspeed_config",
        "local_rank",
        "parallelism_config",
    )

    def may_gain(self, cls: Any, name: str, *, is_blank: bool) -> bool:
        return name not in self.local and super().may_gain(cls, name, is_blank=is_blank)

    def fields(self, value: Any) -> Fields:
        """A token may also be among the arguments for `from_pretrained`, as in TRL's `model_init_kwargs`."""
        found = self.attributes(value)
        for name, item in found.items():
            if name.endswith("hub_token"):
                found[name] = withheld(item)
            elif name.endswith("_kwargs") and type(item) is dict and "token" in item:
                found[name] = item | {"token": withheld(item["token"])}
        return found


def record_kind(cls: type) -> Record | None:
    """None unless the instances of a class are records."""
    if issubclass(cls, tuple):
        return _NamedTuple() if hasattr(cls, "_fields") else None
    if derives_from(cls, "pydantic.main", "BaseModel"):
        return _PydanticModel()
    if derives_from(cls, "transformers.configuration_utils", "PreTrainedConfig", "PretrainedConfig"):
        return _TransformersConfig()
    if derives_from(cls, "transformers.generation.configuration_utils", "GenerationConfig"):
        return _TransformersConfig()
    if derives_from(cls, "transformers.training_args", "TrainingArguments"):
        return _TrainingArguments()
    if dataclasses.is_dataclass(cls) and not cls.__module__.startswith(_OWN_MODULES) and _is_plain_object(cls):
        return Record()
    return None


def _is_plain_object(cls: type) -> bool:
    """Whether attributes are all that an instance has: not if the class derives from dict or float, say."""
    return all(base is object or base.__module__ != "builtins" for base in cls.__mro__)


def _is_free(cls: type, name: str) -> bool:
    """Whether an attribute of that name would be mere data, and hide no method."""
    return not name.startswith("__") and not callable(getattr(cls, name, None))


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and isinstance(value, int | float | str | None) and value == default


def _slots(cls: type) -> list[str]:
    members = [member for base in cls.__mro__ for member in vars(base).items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _held(value: Any) -> Fields:
    """An instance's own attributes."""
    found = {}
    for name in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found | getattr(value, "__dict__", {})


def _put(value: Any, name: str, item: Any) -> None:
    """Set an attribute, past `__setattr__` and properties."""
    if isinstance(inspect.getattr_static(type(value), name, None), types.MemberDescriptorType):
        object.__setattr__(value, name, item)
    else:
        vars(value)[name] = item
