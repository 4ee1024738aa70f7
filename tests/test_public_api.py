"""What is public stays. `public_api.txt` may gain lines and optional arguments, and never lose or change one."""

import dataclasses
import importlib.util
import inspect
from pathlib import Path

import numpy as np
import typer

import zckpt
from zckpt.cli.commands import app

PINNED = Path(__file__).with_name("public_api.txt")
ADAPTERS = {"StorageWriter": "torch", "StorageReader": "torch", "CheckpointIO": "lightning"}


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
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        prefix = f"$ zckpt {name}".strip()
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        yield " ".join([prefix, *(one.name.upper() if one.required else f"[{one.name.upper()}]" for one in arguments)])
        for option in (one for one in command.params if one not in arguments):
            choices = "|".join(map(str, getattr(option.type, "choices", ())))
            value = "" if option.is_flag else f" {choices or 'VALUE'}"
            ending = " (required)" if option.required else f" = {option.default}" if option.default else ""
            yield from (f"{prefix} {flag}{value}{ending}" for flag in (*option.opts, *option.secondary_opts))


def surface(folder):
    present = [name for name, library in ADAPTERS.items() if importlib.util.find_spec(library)]
    adapters = [f"zckpt.torch.{name}{signature(getattr(zckpt.torch, name))}" for name in present]
    return sorted([*python_surface(folder), *adapters, *command_surface()])


def test_signatures_and_flags_are_the_pinned_ones(tmp_path):
    absent = tuple(
        f"zckpt.torch.{name}(" for name, library in ADAPTERS.items() if not importlib.util.find_spec(library)
    )
    assert surface(tmp_path) == [line for line in PINNED.read_text().splitlines() if not line.startswith(absent)]
