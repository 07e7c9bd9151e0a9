"""Two Trainer steps of 8 rows: `distributed_worker.py START OUT STRATEGY [gpu]`, alone or under torchrun.

With `tapered` and a command in their place, it runs that command with FSDP on the CPU.
"""

import os
import sys

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tapered.cli import main
from tapered.training import TaperedTrainer


def shard_on_cpu():
    """accelerate turns FSDP on only for accelerators, and runs DDP on CPUs without a word. The code itself works."""
    real_init = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        real_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugin

    AcceleratorState.__init__ = init


def train(start, out, strategy, on_gpu=False):
    rows = torch.randint(3, 300, (8, 12), generator=torch.Generator().manual_seed(2))
    data = [{"input_ids": r, "labels": r.masked_fill(torch.arange(12) > 2 + i, -100)} for i, r in enumerate(rows)]
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    arguments = TrainingArguments(
        str(out),
        max_steps=2,
        per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
        optim="sgd",
        learning_rate=0.1,
        use_cpu=not on_gpu,
        report_to="none",
        save_strategy="no",
        ddp_find_unused_parameters=False,
        **fsdp if strategy == "fsdp" else {},
    )
    if strategy == "fsdp" and not on_gpu:
        shard_on_cpu()
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(start), arguments, train_dataset=data)
    assert trainer.is_fsdp_enabled == (strategy == "fsdp")
    trainer.train()
    trainer.save_model()


def sharded_command():
    real_step = TaperedTrainer.training_step

    def step(self, model, *args, **kwargs):
        assert any(hasattr(parameter, "to_local") for parameter in model.parameters()), "the model is not sharded"
        assert self.state.global_step != int(os.environ.get("KILL_AT_STEP", -1)), "killed"
        return real_step(self, model, *args, **kwargs)

    TaperedTrainer.training_step = step
    shard_on_cpu()
    del sys.argv[1]
    sys.exit(main())


if __name__ == "__main__":
    sharded_command() if sys.argv[1] == "tapered" else train(*sys.argv[1:])
