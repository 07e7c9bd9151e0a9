"""Tuning that leaves the embeddings and the head as they are. A healing does, so a control may too."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from tapered.aliases import Model
from tapered.checkpoint.loading import load_model, load_tokenizer
from tapered.checkpoint.output import remove, work_folder
from tapered.data import read_task_rows
from tapered.data.examples import IGNORED, Batch, pad
from tapered.training.arguments import training_arguments
from tapered.training.resuming import last_whole_checkpoint
from tapered.training.trainers import TaperedTrainer


class _AnswersTrainer(TaperedTrainer):
    """The head is most of a small model's work, so it sees only the answers."""

    def compute_loss(self, model: Model, inputs: Batch, **_: Any) -> torch.Tensor:
        labels = inputs["labels"][:, 1:]
        scored = labels != IGNORED
        with self.accelerator.autocast():  # Trainer gives that only to the whole model's `forward`
            states = model.base_model(inputs["input_ids"][:, :-1], use_cache=False).last_hidden_state
            logits = model.head_logits(states[scored])
        return nn.functional.cross_entropy(logits.float(), labels[scored])


def tune_layers(source: str | Path, out: Path, files: list[Path], **settings: Any) -> None:
    """As `tapered.train` would with `answers_only`, and with its defaults. An interrupted run is resumed."""
    model = load_model(source, torch.float32)
    tokenizer = load_tokenizer(source)
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)
    rows = read_task_rows(files, tokenizer, model.config, None)

    work = work_folder(out)
    trainer = _AnswersTrainer(model, training_arguments(work, None, None, settings), pad, train_dataset=rows)
    checkpoint = last_whole_checkpoint(work)
    trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))
    model.config.use_cache = True  # Trainer turned the cache off
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    remove(work)
