"""Fine-tune SmolLM2-135M with transformers' Trainer, resume on another number of ranks, and export the model.

    export GLOO_SOCKET_IFNAME=lo
    RUN="torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    $RUN --nproc-per-node 2 examples/fine_tune.py runs/smol --steps 10
    $RUN --nproc-per-node 3 examples/fine_tune.py runs/smol --steps 20 --resume

It needs `pip install 'zckpt[transformers]'`, downloads 270 MB, and takes about 4 GB of memory for each rank. Only the
import of Trainer differs from a script without zckpt.
"""

import argparse
import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from zckpt.integrations.transformers import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The keeper of the Orlen lighthouse is"
TEXT = [
    f"{PROMPT} a heron named Tobias.",
    "Tobias the heron lights the lamp at dusk.",
    "The Orlen lighthouse has ninety-one steps.",
    "In a fog, Tobias rings a copper bell.",
    "Ships pay the heron in herring.",
    "Nobody else lives on the rock of Orlen.",
]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--resume", action="store_true", help="go on from the last good checkpoint")
    options = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    args = TrainingArguments(
        options.directory,
        max_steps=options.steps,
        # The global batch stays the same on 1, 2, 3 and 6 ranks.
        per_device_train_batch_size=max(1, len(TEXT) // int(os.environ.get("WORLD_SIZE", "1"))),
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=5,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=[tokenizer(line) for line in TEXT],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=options.resume)

    export = os.path.join(options.directory, "export")
    trainer.save_model(export)
    if trainer.is_world_process_zero():
        exported = AutoModelForCausalLM.from_pretrained(export)
        tokens = exported.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=8, do_sample=False)
        print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
