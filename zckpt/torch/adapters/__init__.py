"""zckpt behind the checkpoint interfaces of torch.distributed.checkpoint (DCP) and Lightning.

DCP shows a storage only a flattened copy of the state, in which int keys are strings, empty dicts are gone and an
optimizer's parameters have no names. Nor does it tell the storage the process group. zckpt's engine needs the call as
the user made it, a `dcp_calls.Call`, and there are two routes by which `dcp_writer` and `dcp_reader` get that:

- `dcp_planners`: the user passes `**writer.arguments(state)`, and the call travels through DCP's public interfaces.
- `dcp_frames`: the user passes just `storage_writer=writer`, and the call is read from DCP's stack frames.
"""
