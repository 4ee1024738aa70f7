"""Labels: the type names under which values are saved without registration."""

import sys
from typing import Any, NamedTuple

DATACLASS = "dataclass"
NAMED_TUPLE = "namedtuple"
PYDANTIC = "pydantic"
TRANSFORMERS = "transformers"
OMEGACONF = "omegaconf"
ENUM = "enum"
SECRET = "secret"

#: The kinds whose value is a mapping of fields.
RECORDS = (DATACLASS, NAMED_TUPLE, PYDANTIC, TRANSFORMERS)
KINDS = (*RECORDS, OMEGACONF, ENUM, SECRET)
_KINDS_BY_PREFIX = {f"python.{kind}": kind for kind in KINDS}


class Label(NamedTuple):
    """The two parts of a type name such as "python.dataclass:train.Config"."""

    kind: str
    class_name: str

    @property
    def short_name(self) -> str:
        """The class's name without its module."""
        name, bracket, parameters = self.class_name.partition("[")
        return name.rpartition(".")[2] + bracket + parameters

    def text(self, value: Any) -> str:
        """A saved value with this label, much as Python would show it: "Config(width=8)", or "Colour.RED"."""
        if self.kind == SECRET:
            return "<a secret, not saved>"
        if self.kind == ENUM:
            return f"{self.short_name}.{member_name(value)}"
        if self.kind in RECORDS and isinstance(value, dict):
            fields = ", ".join(f"{name}={item!r}" for name, item in value.items())
            return f"{self.short_name}({fields})"
        return f"{self.short_name}({value!r})"

    def fits(self, cls: type) -> bool:
        """Whether a class has this name. Its module does not count, since code moves and a script is `__main__`.

        The classes around it do count: `Adam.Config` is not `SGD.Config`.
        """
        return self.class_name.endswith("." + _name_in_module(cls).rpartition("<locals>.")[2])


def member_name(value: Any) -> str:
    """The name in the saved value of an Enum's member."""
    return str(value[0] if isinstance(value, tuple) and value else value)


def full_name(cls: type) -> str:
    """A class's name with its module, the same in a script and in the processes that it spawns."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{_name_in_module(cls)}"


def _name_in_module(cls: type) -> str:
    outer = cls.__qualname__.partition("[")[0].split(".")[:-1]
    return ".".join([*outer, cls.__name__])


def type_name(kind: str, cls: type) -> str:
    """The label of a class's instances, as it is saved."""
    return f"python.{kind}:{full_name(cls)}"


def parse_label(name: str) -> Label | None:
    """None if an object's type name is not a label, but that of a registered or built-in type."""
    prefix, colon, class_name = name.partition(":")
    if not colon or prefix not in _KINDS_BY_PREFIX:
        return None
    return Label(_KINDS_BY_PREFIX[prefix], class_name)


def derives_from(cls: type, module: str, *names: str) -> bool:
    """Whether a class derives from one of a library's classes, without importing that library."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    bases = tuple(members[name] for name in names if isinstance(members.get(name), type))
    return issubclass(cls, bases)
