"""A data loader that Accelerate has prepared: plain or stateful, sharded or dispatching."""

import dataclasses
from typing import Any

from torch.utils.data import IterableDataset

from zckpt.engine.load.match.finish import Finish
from zckpt.engine.load.match.matching import Matching, Place
from zckpt.engine.results import warn
from zckpt.errors import UnsupportedValueError
from zckpt.format.values import Node, entries
from zckpt.torch.state.loaders import accelerate_internals
from zckpt.torch.state.loaders.order import innermost
from zckpt.torch.state.loaders.sampler import ElasticSampler
from zckpt.torch.state.loaders.stateful import (
    GENERATORS,
    PROGRESS,
    LoaderHolder,
    require_in_order,
    set_generator,
    state_of,
)
from zckpt.torch.state.loaders.tracking import Progress, Tracker, generators_of

_REMEDY = "To prevent this, give the state to CheckpointManager.restore, a load or a save before the first epoch."


class PreparedLoaderHolder(LoaderHolder):
    """Each rank saves its epoch, the number of batches that it took, and what their order was drawn from."""

    def objects(self) -> list[Any]:
        return [self.owner, self.owner.base_dataloader, self._sampler(), Tracker.found_in(self.owner)]

    def contents(self) -> Any:
        loader = self.owner
        progress = self.tracker().progress(loader)
        doubt = _doubt(progress.taken, has_order=progress.order is not None)
        if doubt:
            warn(f"A prepared loader is being saved {doubt}. {_REMEDY}")
        return {
            PROGRESS: dataclasses.asdict(progress),
            GENERATORS: {name: state_of(generator) for name, generator in generators_of(loader).items()},
            "shape": self._shape(),
            "seed": getattr(self._sampler(), "initial_seed", None),
            "is_unstarted": accelerate_internals.has_unused_iterator(loader.base_dataloader),
        }

    def tracker(self) -> Tracker:
        """From the first call on, the loader's passes are followed."""
        accelerate_internals.require_known(self.owner)
        base, sampler = self.owner.base_dataloader, self._sampler()
        if isinstance(sampler, ElasticSampler) and sampler.num_replicas > 1:
            raise UnsupportedValueError(
                "both Accelerate and the loader's ElasticSampler split the data among the ranks, so most samples are "
                "never used. Do not prepare that loader."
            )
        require_in_order(base)
        return Tracker.of(self.owner, self._adapter)

    def _sampler(self) -> Any:
        return innermost(accelerate_internals.index_sampler(self.owner.base_dataloader))[1]

    def _shape(self) -> dict[str, Any]:
        """What decides which samples a number of batches stands for."""
        base = self.owner.base_dataloader
        shape = {"kind": "dispatching" if accelerate_internals.is_dispatcher(self.owner) else "sharded"}
        if isinstance(base.dataset, IterableDataset):
            return shape | {"batch size": base.batch_size, "number of workers": base.num_workers}
        batch_size = getattr(accelerate_internals.index_sampler(base), "batch_size", None)
        sampler = type(self._sampler()).__name__
        return shape | {"batch size": batch_size, "dataset's length": len(base.dataset), "sampler": sampler}

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        saved = entries(node) or {}
        if PROGRESS not in saved and not self.owner.use_stateful_dataloader:
            return matcher.mismatch(None, place.name, "the state has a prepared loader, the checkpoint has not")
        if PROGRESS in saved and matcher.selection.takes(place.name):
            self.tracker()
            progress, shape = entries(saved[PROGRESS]) or {}, entries(saved["shape"]) or {}
            differences = [
                f"{name} is {own!r} and was {shape.get(name)!r}"
                for name, own in self._shape().items()
                if own != shape.get(name)
            ]
            if differences and progress["taken"]:
                difference = f"it was saved within an epoch, and its {', and its '.join(differences)}"
                return matcher.mismatch(None, place.name, difference)
            doubt = _doubt(progress["taken"], has_order=progress["order"] is not None)
            if doubt:
                matcher.findings.warnings.append(f"{place.name!r} was saved {doubt}.")
        return self._match_whole(matcher, node, place)

    def restore(self, contents: Any) -> None:
        loader, base = self.owner, self.owner.base_dataloader
        if PROGRESS not in contents:  # torchdata's own state, as earlier releases saved it
            LoaderHolder(base, self._adapter).restore(contents)
            return
        tracker = self.tracker()
        tracker.pending = Progress(**contents[PROGRESS])
        loader.iteration = tracker.pending.epoch
        if accelerate_internals.is_seedable(self._sampler()) and contents["seed"] is not None:
            self._sampler().initial_seed = contents["seed"]
        for name, generator in generators_of(loader).items():
            if name in contents[GENERATORS]:
                set_generator(generator, contents[GENERATORS][name])
        if not contents["is_unstarted"]:
            accelerate_internals.drop_iterator(base)


def _doubt(taken: int | None, *, has_order: bool) -> str | None:
    if taken is None:
        return "after a loop left its first pass that zckpt saw, so a resumed run begins that epoch again"
    if taken and not has_order:
        return "in a pass whose order cannot be recovered, so the rest of that epoch may repeat samples and miss others"
    return None
