"""Members of an Enum. They go by name, since `auto()` renumbers them and their values may be anything."""

import enum
from typing import Any


def contents(member: enum.Enum) -> str | tuple[str, Any]:
    """Its name. A member that equals a plain value, as an IntEnum's does, also has that value."""
    name = _flag_name(member) if isinstance(member, enum.Flag) else member.name
    if isinstance(member, int):
        return name, int.__int__(member)
    if isinstance(member, float):
        return name, float.__float__(member)
    if isinstance(member, str):
        return name, str.__str__(member)
    return name


def _flag_name(flags: enum.Flag) -> str:
    """Such as "READ|WRITE". Bits that have no name follow as a number, and no bits at all are "0"."""
    names, rest = [], flags.value
    for name, member in type(flags).__members__.items():
        if member.value and member.value & rest == member.value and member.value.bit_count() == 1:
            names.append(name)
            rest &= ~member.value
    if rest or not names:
        names.append(str(rest))
    return "|".join(names)


def member_named(cls: type[enum.Enum], name: str) -> enum.Enum | None:
    """None if the class has no such member."""
    if not issubclass(cls, enum.Flag):
        return cls.__members__.get(name)
    try:
        bits = 0
        for part in name.split("|"):
            bits |= cls[part].value if part in cls.__members__ else int(part)
        flags = cls(bits)
    except ValueError:
        return None
    return flags if isinstance(flags, cls) and flags.value == bits else None
