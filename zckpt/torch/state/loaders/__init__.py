"""Data loaders in the state: torchdata's, with or without an ElasticSampler, and those that Accelerate has prepared."""

from typing import Any

from torch.utils.data import DataLoader

from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import Holder, has_state_dict, record_fields
from zckpt.engine.state.wrappers import PerRank
from zckpt.torch import internals
from zckpt.torch.state.loaders import accelerate_internals
from zckpt.torch.state.loaders.elastic import ElasticLoaderHolder, Misplaced
from zckpt.torch.state.loaders.prepared import PreparedLoaderHolder
from zckpt.torch.state.loaders.sampler import ElasticSampler
from zckpt.torch.state.loaders.stateful import LoaderHolder, sampler_of


def loader_holder(value: Any, adapter: Adapter) -> Holder | None:
    """The holder of a data loader; None for any other value."""
    if accelerate_internals.is_prepared_loader(value):
        return PreparedLoaderHolder(value, adapter)
    if isinstance(value, internals.loaded("torchdata.stateful_dataloader", "StatefulDataLoader")):
        if isinstance(sampler_of(value), ElasticSampler) and internals.has_stock_state(value):
            return ElasticLoaderHolder(value, adapter)
        return LoaderHolder(value, adapter)
    sampler = sampler_of(value) if isinstance(value, DataLoader) else value
    if isinstance(sampler, ElasticSampler) and not has_state_dict(value):
        return Misplaced(value)
    return None


def follow_loaders(value: Any, adapter: Adapter) -> None:
    """Begin to follow the prepared loaders in a state, so that the order of their first epoch is noted too."""
    if accelerate_internals.is_prepared_loader(value):
        PreparedLoaderHolder(value, adapter).tracker()
    elif isinstance(value, PerRank):
        follow_loaders(value.value, adapter)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            follow_loaders(item, adapter)
    elif record_fields(value):
        follow_loaders(record_fields(value), adapter)
