"""Tiny real training runs. The right answer is always that of transformers' own Trainer."""

import gc
import os
import signal
import sys
from pathlib import Path

import accelerate.utils.other
import peft
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from torch.distributed.tensor import DTensor

from tests.support import ranks
from zckpt.integrations.transformers import CheckpointMixin, Trainer
from zckpt.storage.local.commit import LocalAttempt

# Each rank would take seconds to import these.
SLOW_IMPORTS = ["peft", "transformers.models.llama.modeling_llama", "zckpt.integrations.transformers.trainer"]
ranks.CONTEXT.set_forkserver_preload([*ranks.PRELOAD, *SLOW_IMPORTS])
# Accelerate would import DeepSpeed on each rank, only to see that the model is no engine.
accelerate.utils.other.is_deepspeed_available = lambda: "deepspeed" in sys.modules
# Each `train` collects garbage. With all these modules to look through, that takes longer than the training.
gc.freeze()

EXAMPLES = 60


def tiny_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=20,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.3,
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.2, **options)
    return peft.get_peft_model(model, config)


def examples(count=EXAMPLES):
    """The first token of each is its number."""
    rows = torch.randint(1, 64, (count, 6), generator=torch.Generator().manual_seed(1))
    rows[:, 0] = torch.arange(count)
    return [{"input_ids": row, "labels": row} for row in rows.tolist()]


def announce_ranks():
    """Tell Accelerate of the running group, as torchrun would."""
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # unused, since the group is there


def arguments(folder, kind=transformers.TrainingArguments, **options):
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    announce_ranks()
    defaults = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "max_steps": 12,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "warmup_steps": 3,
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = kind(str(folder), **defaults | options)
    if args.fsdp:
        # Accelerate offers FSDP only where it sees accelerators. All else then runs on gloo as it would there.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    return args


def make(folder, *, stock=False, setup="plain", model=None, data=None, callbacks=None, **options):
    """A Trainer. `setup` has any of the words fsdp2, lora and trl."""
    model = tiny_model() if model is None else model
    data = examples() if data is None else data
    if "lora" in setup:
        model = with_lora(model, modules_to_save=["post_attention_layernorm"])
    if "fsdp2" in setup:
        options["fsdp"] = True
    if "trl" in setup:
        return _sft_trainer(folder, stock, model, data, callbacks, options)
    kind = transformers.Trainer if stock else Trainer
    args = arguments(folder, **options)
    return kind(model=model, args=args, train_dataset=data, eval_dataset=examples(6), callbacks=callbacks)


class WithOwnExport(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "own").touch()


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(64)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def _sft_trainer(folder, stock, model, data, callbacks, options):
    import datasets
    import trl

    class SFTTrainer(CheckpointMixin, trl.SFTTrainer):
        pass

    kind = trl.SFTTrainer if stock else SFTTrainer
    args = arguments(folder, trl.SFTConfig, **options)
    data = datasets.Dataset.from_list(data)
    return kind(model=model, args=args, train_dataset=data, processing_class=tokenizer(), callbacks=callbacks)


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return {name: _whole(tensor) for name, tensor in model.state_dict().items()}


def state_of(trainer):
    """All that later steps depend on, apart from random numbers."""
    state = {"model": weights(trainer.model), "moments": {}}
    for name, parameter in trainer.model.named_parameters():
        for key, value in trainer.optimizer.state.get(parameter, {}).items():
            state["moments"][f"{name}/{key}"] = _whole(value)
    state["rates"] = [group["lr"] for group in trainer.optimizer.param_groups]
    state["schedule"] = trainer.lr_scheduler.last_epoch
    state["losses"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return state


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Watch(transformers.TrainerCallback):
    """Records the state at the start and after each step, and the examples that this rank trains on."""

    def __init__(self, trainer):
        self.states = {}
        self.seen = []
        self._trainer = trainer
        trainer.add_callback(self)
        trainer.model.register_forward_pre_hook(self._note_examples, with_kwargs=True)

    def _note_examples(self, model, args, kwargs):
        self.seen.append(kwargs["input_ids"][:, 0].tolist())

    def on_train_begin(self, args, state, control, **kwargs):
        self.first_step = state.global_step
        self.states[state.global_step] = state_of(self._trainer)

    def on_log(self, args, state, control, **kwargs):
        self.states.setdefault(state.global_step, state_of(self._trainer))


def die_while_saving(step):
    """From now on, a SIGKILL ends this process when that step's files are written, and not yet committed."""
    commit = LocalAttempt.commit

    def deadly_commit(attempt, manifest):
        if f"checkpoint-{step}/" in attempt._final:
            os.kill(os.getpid(), signal.SIGKILL)
        commit(attempt, manifest)

    LocalAttempt.commit = deadly_commit


def flip_a_bit(step_folder):
    files = [path for path in (step_folder / "zckpt" / "arrays" / "optim").rglob("*") if path.is_file()]
    chunk = max((path for path in files if path.name != "zarr.json"), key=lambda path: path.stat().st_size)
    data = bytearray(chunk.read_bytes())
    data[0] ^= 1
    chunk.chmod(0o644)
    chunk.write_bytes(data)


def steps_in(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))
