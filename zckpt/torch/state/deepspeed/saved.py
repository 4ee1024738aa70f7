"""Recognise a saved engine, also for a state that has only a plain module in its place."""

import glob

from zckpt.engine.load.match.matching import Matching, Place
from zckpt.engine.load.selection import Patterns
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
