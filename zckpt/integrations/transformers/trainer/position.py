"""Where in the data a run goes on, and when it ends.

Trainer divides the step by the steps per epoch. With another global batch that lands somewhere else in the data, or
even past the end. Here a run goes on from the same epoch and example, and keeps counting its steps where it stopped.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from zckpt.engine.results import warn


class Extent(NamedTuple):
    """How long a run is: what `Trainer.set_initial_training_values` returns."""

    epochs: int
    steps_per_epoch: int
    examples: int
    examples_in_all: int
    global_batch: int
    batches_per_epoch: int
    last_step: int


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How a run cuts its data into steps. A batch is what all ranks together take in one forward pass."""

    #: None for a stream.
    examples: int | None
    examples_per_batch: int
    batches_per_step: int
    batches_per_epoch: int
    #: How many steps more the run has taken than it would have, had it always had this global batch.
    extra_steps: int = 0

    @property
    def global_batch(self) -> int:
        """The examples in one step of the optimizer."""
        return self.examples_per_batch * self.batches_per_step


@dataclass(frozen=True)
class Course:
    """What a run is about to do."""

    extent: Extent
    batching: Batching
    #: The epoch to go on with, and the batches of it that are done. None leaves both to Trainer.
    start: tuple[int, int] | None = None


def resumed(new: Course, saved: Batching, *, step: int, epochs: float, counts_epochs: bool) -> Course:
    """The course of a run that has done `step` steps and `epochs` epochs, such as 1.25, with the `saved` batching.

    `new` is its course from scratch. `counts_epochs` says that num_train_epochs ends the run, and not max_steps.
    """
    now = new.batching
    if saved.examples != now.examples:
        warn(
            f"The training data had {saved.examples} examples, and now has {now.examples}. So Trainer infers the "
            "position in it from the step alone, and may repeat or skip examples."
        )
        return new
    epoch, batches = _batches_done(saved, epochs)
    is_cut_anew = (saved.examples_per_batch, saved.batches_per_step) != (now.examples_per_batch, now.batches_per_step)
    if is_cut_anew:
        whole_steps = batches * saved.examples_per_batch // now.global_batch
        batches = whole_steps * now.batches_per_step
    steps_in_epoch = batches // now.batches_per_step

    extra_steps = saved.extra_steps
    if now.examples is None:
        extent = _longer_epochs(new.extent, max(0, steps_in_epoch - step), now.batches_per_step)
    else:
        if is_cut_anew:  # with drop_last, even the same global batch may give another number of steps
            extra_steps = step - (epoch * new.extent.steps_per_epoch + steps_in_epoch)
        extent = _shifted(new.extent, extra_steps, counts_epochs)

    if saved.global_batch != now.global_batch:
        warn(
            f"The global batch was {saved.global_batch} examples, and is now {now.global_batch}. Training goes on "
            f"after {batches * now.examples_per_batch} examples of epoch {epoch}, and ends at step {extent.last_step}. "
            "The schedule and the intervals still count steps, and the learning rate is not scaled. To keep the global "
            "batch, change per_device_train_batch_size or gradient_accumulation_steps."
        )
    batching = dataclasses.replace(now, batches_per_epoch=extent.batches_per_epoch, extra_steps=extra_steps)
    return Course(extent, batching, start=(epoch, batches))


def _batches_done(saved: Batching, epochs: float) -> tuple[int, int]:
    """The epoch that the saved run was in, and how many of its batches it had trained on."""
    epoch = int(epochs)
    if saved.examples is None and 0 < epoch == epochs:
        # Trainer counts a stream's epoch as whole when it reaches max_steps. The stream itself may go on.
        epoch -= 1
    return epoch, round((epochs - epoch) * saved.batches_per_epoch)


def _shifted(extent: Extent, extra_steps: int, counts_epochs: bool) -> Extent:
    """Keep whichever of the epochs and the last step was asked for, and let the other follow."""
    if counts_epochs:
        return extent._replace(last_step=extent.last_step + extra_steps)
    return extent._replace(epochs=math.ceil((extent.last_step - extra_steps) / extent.steps_per_epoch))


def _longer_epochs(extent: Extent, steps: int, batches_per_step: int) -> Extent:
    """Trainer starts a stream again after max_steps of it, and counts the steps that it skips among them."""
    return extent._replace(
        steps_per_epoch=extent.steps_per_epoch + steps,
        batches_per_epoch=extent.batches_per_epoch + steps * batches_per_step,
    )
