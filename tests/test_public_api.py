"""What is public stays. `public_api.txt` may gain lines and optional arguments, and never lose or change one."""

import dataclasses
import enum
import importlib.util
import inspect
import typing
from pathlib import Path

import numpy as np
import typer

import zckpt
from zckpt.cli.commands import app

PINNED = Path(__file__).with_name("public_api.txt")
ADAPTERS = {"ElasticSampler": "torch", "StorageWriter": "torch", "StorageReader": "torch", "CheckpointIO": "lightning"}


def signature(function):
    found = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in found.parameters.values() if one.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def python_surface(folder):
    zckpt.save(folder / "c", {"w": np.zeros(1)})
    instances = [ckpt := zckpt.open(folder / "c"), ckpt["w"], zckpt.CheckpointManager(folder / "run")]
    for name in zckpt.__all__:
        value = getattr(zckpt, name)
        if inspect.isfunction(value) or name in ("CheckpointManager", "Shard", "FlatShard", "PerRank", "RngState"):
            yield f"zckpt.{name}{signature(value)}"
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"zckpt.{name} < {value.__base__.__name__}"
        else:
            yield f"zckpt.{name}"
        if dataclasses.is_dataclass(value):
            yield from (
                f"zckpt.{name}.{field}" for field in {*value.__dataclass_fields__, *dir(value)} if field[0] != "_"
            )
    for instance in instances:
        for name in (name for name in dir(instance) if name[0] != "_"):
            member = getattr(instance, name)
            yield f"zckpt.{type(instance).__name__}.{name}{signature(member) if inspect.ismethod(member) else ''}"


def command_surface():
    """From the commands' annotations, since typer's own objects change between its versions."""
    for command in (app.registered_callback, *app.registered_commands):
        function = command.callback
        name = "" if command is app.registered_callback else command.name or function.__name__
        prefix, arguments = f"$ zckpt {name}".strip(), []
        for parameter in inspect.signature(function).parameters.values():
            kind, info = typing.get_args(parameter.annotation)
            is_required = parameter.default is parameter.empty
            if isinstance(info, typer.models.ArgumentInfo):
                arguments.append(parameter.name.upper() if is_required else f"[{parameter.name.upper()}]")
                continue
            flags = [one for one in (info.default, *info.param_decls) if isinstance(one, str)]
            kind = (typing.get_args(kind) or [kind])[0]
            value = "|".join(kind) if isinstance(kind, enum.EnumType) else kind.__name__
            ending = "(required)" if is_required else f"= {parameter.default}"
            yield f"{prefix} {' '.join(flags) or '--' + parameter.name.replace('_', '-')} {value} {ending}"
        yield " ".join([prefix, *arguments])


def surface(folder):
    present = [name for name, library in ADAPTERS.items() if importlib.util.find_spec(library)]
    adapters = [f"zckpt.torch.{name}{signature(getattr(zckpt.torch, name))}" for name in present]
    for name in {"StorageWriter", "StorageReader"}.intersection(present):
        adapters.append(f"zckpt.torch.{name}.arguments{signature(getattr(zckpt.torch, name).arguments)}")
    return sorted([*python_surface(folder), *adapters, *command_surface()])


def test_signatures_and_flags_are_the_pinned_ones(tmp_path):
    absent = tuple(f"zckpt.torch.{name}" for name, library in ADAPTERS.items() if not importlib.util.find_spec(library))
    assert surface(tmp_path) == [line for line in PINNED.read_text().splitlines() if not line.startswith(absent)]
