"""Two ranks use all that lies between a device and storage. This runs on the stand-in, and on real GPUs."""

import torch

import zckpt

SHAPE = (2203, 1000)
#: Each is more than one window. They meet in the middle of a row, where no chunk can end.
SPANS = (slice(0, 1_109_333), slice(1_109_333, None))
COLUMNS = (slice(0, 499), slice(499, 1000))


def numbers(start):
    return torch.arange(start, start + SHAPE[0] * SHAPE[1], dtype=torch.int32, device="cpu").view(SHAPE)


def save_twice_and_reshard(folder, rank, put, options):
    """`put` moves a tensor to the device. `options` are those of the saves."""
    span, columns = SPANS[rank], COLUMNS[rank]

    def flat_shard(start):
        return zckpt.FlatShard(put(numbers(start).view(-1)[span].clone()), shape=SHAPE, start=span.start)

    state = {"kept": flat_shard(0), "changed": flat_shard(1)}
    first = zckpt.async_save(folder / "first", state, **options).result()
    assert first.bytes_exchanged

    state["changed"] = flat_shard(2)
    second = zckpt.save(folder / "second", state, base=folder / "first", **options)
    assert second.bytes_exchanged
    assert second.bytes_reused or options.get("packed")  # there, one pack holds both tensors

    for share_reads in (False, True):
        widened, local = put(numbers(7).long()), put(numbers(7)[:, columns].clone())
        target = {"kept": widened, "changed": zckpt.Shard(local, shape=SHAPE, offset=(0, columns.start))}
        zckpt.load(folder / "second", target, reshard=True, cast=True, share_reads=share_reads)
        assert torch.equal(widened.cpu(), numbers(0).long())
        assert torch.equal(local.cpu(), numbers(2)[:, columns])
