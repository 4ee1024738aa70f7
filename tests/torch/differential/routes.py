"""The ways by which a job's state reaches another job through zckpt."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp

import zckpt
import zckpt.torch


@dataclass(frozen=True)
class Route:
    #: Both take a job and a path. Routes with the same `save` share one checkpoint.
    save: Callable
    load: Callable
    #: What zckpt is given to load into: torch's "objects", a user's "wrappers" around them, or "nothing".
    target: str


class Wrapper:
    """A user's object, through which zckpt sees only a `state_dict`."""

    def __init__(self, job):
        self.state_dict, self.load_state_dict = job.state_dicts, job.load_state_dicts


def save_objects(job, path):
    zckpt.save(path, job.state())


def load_objects(job, path):
    zckpt.load(path, job.state())


def save_wrapped(job, path):
    zckpt.save(path, {"app": Wrapper(job)})


def load_wrapped(job, path):
    zckpt.load(path, {"app": Wrapper(job)})


def load_everything(job, path):
    zckpt.load(path, saved := {})
    job.load_state_dicts(saved)


def save_through_dcp(job, path):
    dcp.save(**zckpt.torch.StorageWriter(path).arguments(job.state()))


def load_through_dcp(job, path):
    dcp.load(**zckpt.torch.StorageReader(path).arguments(job.state()))


def save_through_dcp_storage(job, path):
    dcp.save(job.state(), storage_writer=zckpt.torch.StorageWriter(path), no_dist=True)


def load_through_dcp_storage(job, path):
    dcp.load(job.state(), storage_reader=zckpt.torch.StorageReader(path), no_dist=True)


def save_through_lightning(job, path):
    zckpt.torch.CheckpointIO().save_checkpoint(job.state_dicts(), path)


def load_through_lightning(job, path):
    job.load_state_dicts(zckpt.torch.CheckpointIO().load_checkpoint(path))


def load_torch_export(job, path):
    zckpt.convert(path, f"{path}.pt")
    job.load_state_dicts(torch.load(f"{path}.pt", weights_only=False))


def load_dcp_export(job, path):
    zckpt.convert(path, f"{path}.dcp")
    load_with_dcp_alone(job, f"{path}.dcp")


def save_with_dcp_alone(job, path):
    dcp.save(_named_state_dicts(job), checkpoint_id=path, no_dist=True)


def load_with_dcp_alone(job, path):
    contents = _named_state_dicts(job)
    dcp.load(contents, checkpoint_id=path, no_dist=True)
    job.load_state_dicts(contents)


def _named_state_dicts(job):
    """The optimizer's state goes by parameter name, as from `get_state_dict`, which would also take a step."""
    contents = job.state_dicts()
    if "optim" in contents:
        names = [job.names[param] for group in job.optimizer.param_groups for param in group["params"]]
        if job.lenient and not job.recipe.named_parameters:  # with the model hidden, zckpt can only count
            names = [str(number) for number in range(len(names))]
        optim = contents["optim"]
        optim["state"] = {names[number]: state for number, state in optim["state"].items()}
        for group in optim["param_groups"]:
            group["params"] = [names[number] for number in group["params"]]
            group.pop("param_names", None)
    return contents


ROUTES = {
    "direct": Route(save_objects, load_objects, "objects"),
    "wrapped": Route(save_wrapped, load_wrapped, "wrappers"),
    "empty dict": Route(save_objects, load_everything, "nothing"),
    "dcp arguments": Route(save_through_dcp, load_through_dcp, "objects"),
    "dcp storage": Route(save_through_dcp_storage, load_through_dcp_storage, "objects"),
    "lightning": Route(save_through_lightning, load_through_lightning, "nothing"),
    "torch export": Route(save_objects, load_torch_export, "nothing"),
    "dcp export": Route(save_objects, load_dcp_export, "nothing"),
}
