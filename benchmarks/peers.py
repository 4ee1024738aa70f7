"""The contenders. Each saves a State durably, and loads it in place."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import zckpt
from benchmarks.harness import barrier, once, sync_tree
from benchmarks.workloads import State
from zckpt.storage.local.syscalls import sync_folder


class Peer:
    name: str

    def save(self, path: Path, state: State) -> None:
        raise NotImplementedError

    def load(self, path: Path, state: State) -> None:
        raise NotImplementedError


class Zckpt(Peer):
    def __init__(self, name: str = "zckpt", verify: Any = "full", **options: Any) -> None:
        self.name, self._verify, self._options = name, verify, options

    def save(self, path: Path, state: State) -> None:
        zckpt.save(path, state.tensors, **self._options)

    def load(self, path: Path, state: State) -> None:
        zckpt.load(path, state.tensors, verify=self._verify, reshard=True)


class Dcp(Peer):
    """With its defaults, which fsync each file."""

    name = "DCP"

    def save(self, path: Path, state: State) -> None:
        dcp.save(state.tensors, checkpoint_id=path)
        sync_folder(str(path))

    def load(self, path: Path, state: State) -> None:
        dcp.load(state.tensors, checkpoint_id=path)


class TorchCheckpointing(Peer):
    """Meta's torch_checkpointing, with its synchronous saver, which does not sync. Its resharder needs a GPU."""

    name = "torch_checkpointing"

    def __init__(self) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_sync_save()
        # Its direct writes are not aligned, which ext4 refuses.
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        self._manager = config.build()

    def save(self, path: Path, state: State) -> None:
        self._manager.save(str(path), {"state": state.tensors})
        once(lambda: sync_tree(path))

    def load(self, path: Path, state: State) -> None:
        self._manager.load(path, into={"state": state.tensors}, strict=True)


class _PerRank(Peer):
    """A format without shards: each rank writes on its own, and only the same ranks can load."""

    def save(self, path: Path, state: State) -> None:
        path.mkdir(exist_ok=True)
        self.write(own := path / str(dist.get_rank()), state.locals)
        sync_tree(own)
        sync_folder(str(path))

    def load(self, path: Path, state: State) -> None:
        self.read(path / str(dist.get_rank()), state.locals)

    def write(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        raise NotImplementedError

    def read(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        raise NotImplementedError


class Raw(_PerRank):
    name = "raw file per rank"

    def write(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        with file.open("wb") as out:
            for tensor in tensors.values():
                out.write(tensor.numpy().data)
            out.flush()
            os.fsync(out.fileno())

    def read(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        with file.open("rb") as source:
            for tensor in tensors.values():
                source.readinto(tensor.numpy().data)


class Safetensors(_PerRank):
    name = "safetensors per rank"

    def write(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        from safetensors.torch import save_file

        save_file(tensors, file)

    def read(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        from safetensors import safe_open

        with safe_open(file, "pt") as source:
            for name, tensor in tensors.items():
                tensor.copy_(source.get_tensor(name))


class Orbax(_PerRank):
    name = "Orbax per rank"

    def __init__(self) -> None:
        import orbax.checkpoint as ocp

        self._checkpointer = ocp.PyTreeCheckpointer()

    def write(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        self._checkpointer.save(file, {name: tensor.numpy() for name, tensor in tensors.items()})

    def read(self, file: Path, tensors: dict[str, torch.Tensor]) -> None:
        for name, array in self._checkpointer.restore(file).items():
            np.copyto(tensors[name].numpy(), array)


def _chunks(state: State, name: str) -> list[int]:
    rows, *rest = state.shapes[name]
    return [-(-rows // dist.get_world_size()), *rest]


def _rows(state: State, name: str) -> slice:
    return slice(start := state.offsets[name][0], start + len(state.locals[name]))


def _my_share(state: State) -> list[str]:
    return list(state.shapes)[dist.get_rank() :: dist.get_world_size()]


class Tensorstore(Peer):
    """Zarr v3 with one uncompressed chunk per rank. It fsyncs by default."""

    name = "tensorstore"

    def __init__(self) -> None:
        import tensorstore

        self._ts, self._context = tensorstore, tensorstore.Context()

    def _open(self, path: Path, names: Any, metadata: Any = None) -> dict[str, Any]:
        opening = {
            name: self._ts.open(
                {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / name)}}
                | ({"metadata": metadata(name)} if metadata else {}),
                create=bool(metadata),
                context=self._context,
            )
            for name in names
        }
        return {name: future.result() for name, future in opening.items()}

    def save(self, path: Path, state: State) -> None:
        def metadata(name: str) -> dict[str, Any]:
            return {
                "shape": list(state.shapes[name]),
                "data_type": "float32",
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": _chunks(state, name)}},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            }

        self._open(path, _my_share(state), metadata)
        barrier()
        writes = [
            array[_rows(state, name)].write(state.locals[name].numpy(), can_reference_source_data_indefinitely=True)
            for name, array in self._open(path, state.shapes).items()
        ]
        for write in writes:
            write.result()

    def load(self, path: Path, state: State) -> None:
        copies = [
            self._ts.array(state.locals[name].numpy(), copy=False, write=True).write(
                array[_rows(state, name)].translate_to[0]
            )
            for name, array in self._open(path, state.shapes).items()
        ]
        for copy in copies:
            copy.result()


class ZarrPython(Peer):
    name = "zarr-python"

    def __init__(self) -> None:
        import zarr

        self._zarr = zarr

    def save(self, path: Path, state: State) -> None:
        for name in _my_share(state):
            options = {"chunks": _chunks(state, name), "chunk_key_encoding": {"name": "default", "separator": "."}}
            self._zarr.create_array(path / name, shape=state.shapes[name], dtype="f4", compressors=None, **options)
        barrier()
        for name, local in state.locals.items():
            self._zarr.open_array(path / name)[_rows(state, name)] = local.numpy()
        barrier()
        for name in _my_share(state):
            sync_tree(path / name)
        sync_folder(str(path))

    def load(self, path: Path, state: State) -> None:
        for name, local in state.locals.items():
            np.copyto(local.numpy(), self._zarr.open_array(path / name, mode="r")[_rows(state, name)])


def ours_and_dcp(*, packed: bool = False) -> list[list[Peer]]:
    """Teams: a saver, followed by other ways to load what it saved."""
    teams: list[list[Peer]] = [[Zckpt(), Zckpt("zckpt, fast", "fast")], [Dcp()]]
    return [*teams, [Zckpt("zckpt, packed", packed=True)]] if packed else teams


def everyone() -> list[list[Peer]]:
    peers = [TorchCheckpointing(), Raw(), Safetensors(), Tensorstore(), ZarrPython()]
    if importlib.util.find_spec("orbax"):
        peers.append(Orbax())
    return ours_and_dcp(packed=True) + [[peer] for peer in peers]
