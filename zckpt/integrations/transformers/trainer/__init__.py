"""transformers' `Trainer` with zckpt's checkpoints.

| File | Job |
|---|---|
| `mixin.py` | The methods that replace Trainer's. Only this file touches Trainer's private names |
| `hooks.py` | The list of those names, and the check that they are still there |
| `setups.py` | Which set-ups keep Trainer's own checkpoints, and which callbacks a save must be waited for |
| `folders.py` | What lies in `checkpoint-N`, and the rotation of those folders |
| `saving.py` | The background save |
| `exporting.py` | The files for `from_pretrained` |
| `resuming.py` | Which folder a run resumes from |
| `local.py` | The steps on the nodes' own disks |
| `contents.py` | What is saved, and loaded again |
| `position.py` | Where in the data a run goes on |
"""

from zckpt.integrations.transformers.trainer.mixin import CheckpointMixin, Trainer

__all__ = ["CheckpointMixin", "Trainer"]
