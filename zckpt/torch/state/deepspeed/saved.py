"""For programs that take an engine for a module whose one child is called `module`, as torch does."""

import glob

from zckpt.engine.load.match.matching import Matching, Place
from zckpt.engine.load.selection import Patterns, Selection
from zckpt.format.values import Node, class_of, entries

#: The label of a saved engine.
ENGINE_CLASS = "deepspeed.DeepSpeedEngine"


def weights_for_module(matcher: Matching, node: Node, place: Place) -> Node:
    """What a plain module takes of a node: of a saved engine its `model`, and of any other node all.

    The masters are rounded to the module's dtype, which gives the weights that the engine computed with.
    """
    parts = entries(node) or {}
    if class_of(node) != ENGINE_CLASS or "model" not in parts:
        return node
    selection = matcher.selection
    selection.cast = Patterns("cast", [*selection.cast.texts, glob.escape(place.name)])
    matcher.findings.unasked += [place.child(key).name for key in parts if key != "model"]
    return parts["model"]


def follow_module_patterns(selection: Selection, engine_name: str, model_name: str) -> None:
    """Make a pattern such as "engine/module.head" mean that entry of the engine's model, which is at `model_name`."""
    child = f"{engine_name}/module"

    def followed(text: str) -> str:
        if text == child:
            return model_name
        if text.startswith(f"{child}."):
            return f"{model_name}/{text.removeprefix(f'{child}.')}"
        return text

    for option in ("include", "exclude", "cast", "pad"):
        old: Patterns = getattr(selection, option)
        new = Patterns(option, map(followed, old.texts))
        new.used = old.used
        setattr(selection, option, new)
