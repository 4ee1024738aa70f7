"""Slices, transpositions, concatenations and stacks of saved tensors, as geometry alone.

Any sequence of these operations comes down to a *view*: a shape that is tiled by *segments*. A segment is a box of one
saved tensor, with its axes in some order, at some place in the view. So a box of the view is read by reading a box from
each segment that it meets, and nothing else.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from zckpt.plan.boxes import Box, Index, intersect, whole, within

#: For each axis of a view, the saved axis that it runs along. None where the segment has no such axis, and is one
#: element thick. Likewise, it takes one position of each saved axis that is not listed.
Axes: TypeAlias = tuple[int | None, ...]


class Segment(NamedTuple):
    """The `box` of the saved tensor `name`, which lies at `place` in a view."""

    name: str
    box: Box
    axes: Axes
    place: Box

    def narrowed(self, place: Box) -> "Segment":
        """The part of the segment that lies at a place inside its own."""
        box = list(self.box)
        for axis, (start, stop) in zip(self.axes, within(place, self.place), strict=True):
            if axis is not None:
                origin = box[axis][0]
                box[axis] = origin + start, origin + stop
        return Segment(self.name, tuple(box), self.axes, place)


class View(NamedTuple):
    """Equal views have equal elements. The methods take axes and ranges that are known to be valid."""

    shape: Index
    segments: tuple[Segment, ...]

    @staticmethod
    def of(name: str, shape: Index) -> "View":
        """All of a saved tensor, as it is."""
        return View(shape, (Segment(name, whole(shape), tuple(range(len(shape))), whole(shape)),))

    @property
    def names(self) -> list[str]:
        """The saved tensors that it draws on."""
        return list(dict.fromkeys(segment.name for segment in self.segments))

    def segments_in(self, box: Box) -> list[Segment]:
        """The parts of the segments that lie in a box of the view."""
        common = ((segment, intersect(segment.place, box)) for segment in self.segments)
        return [segment.narrowed(place) for segment, place in common if place is not None]

    def sliced(self, axis: int, start: int, stop: int) -> "View":
        """A range along one axis."""
        box = _replaced(whole(self.shape), axis, (start, stop))
        segments = [segment._replace(place=within(segment.place, box)) for segment in self.segments_in(box)]
        return View((*self.shape[:axis], stop - start, *self.shape[axis + 1 :]), tuple(segments))

    def rearranged(self, order: Sequence[int | None]) -> "View":
        """With the axes in this order. None makes a new axis of length 1, and only such axes may be left out."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in order)
        segments = []
        for segment in self.segments:
            axes = tuple(None if axis is None else segment.axes[axis] for axis in order)
            place = tuple((0, 1) if axis is None else segment.place[axis] for axis in order)
            segments.append(segment._replace(axes=axes, place=place))
        return View(shape, tuple(segments))

    def over(self, names: Mapping[str, str]) -> "View":
        """The same view of other tensors, which have the same shapes."""
        return View(self.shape, tuple(segment._replace(name=names[segment.name]) for segment in self.segments))


def concatenated(views: Sequence[View], axis: int) -> View:
    """Views that differ in length along one axis only, end to end."""
    segments = []
    length = 0
    for view in views:
        for segment in view.segments:
            start, stop = segment.place[axis]
            segments.append(segment._replace(place=_replaced(segment.place, axis, (length + start, length + stop))))
        length += view.shape[axis]
    shape = views[0].shape
    return View((*shape[:axis], length, *shape[axis + 1 :]), tuple(segments))


def _replaced(box: Box, axis: int, side: tuple[int, int]) -> Box:
    return (*box[:axis], side, *box[axis + 1 :])
