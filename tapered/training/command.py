"""`tapered train`."""

import contextlib
import copy
import math
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TrainingArguments, set_seed

from ..aliases import Config, Model, Name, Tokenizer
from ..checkpoint.card import Origin, describe_call, write_card
from ..checkpoint.loading import fingerprint, load_model, load_tokenizer, own_weights, rebuild
from ..checkpoint.output import SHARD_SIZE
from ..checkpoint.source import Source
from ..configuration.counting import count_parameters, empty_model
from ..data import DataLike, Examples, local_paths, read_examples, tokenize, window_length
from ..data.examples import pad
from ..devices import require_memory
from ..errors import TaperedError
from .arguments import training_arguments
from .lora import add_adapters, merge_adapters
from .options import Options
from .packing import PackedWindows
from .report import TrainingReport
from .resuming import RunFolder
from .scratch import adopt_special_tokens, pop_recipe, train_tokenizer
from .trainers import TaperedTrainer, TokenizerSaver


def train(
    name: Name,
    out: Name,
    data: DataLike,
    *,
    resume: bool = False,
    overwrite: bool = False,
    command: str | None = None,
    **options: Any,
) -> TrainingReport | None:
    """Train a checkpoint on text or on answers, and save it with a card. Only the main process returns a report.

    Args:
        name: A Hub name, a folder, or with `from_scratch` a recipe file.
        out: The folder for the result and Trainer's checkpoints, which `overwrite` allows to hold files.
        data: The text to train on.
        resume: Go on from the last checkpoint in `out`.
        command: What the card gives as the way to make it again.
        options: The fields of `tapered.training.options.Options` and of `TrainingArguments`. They override a recipe's.
    """
    source = Source(name, torch.float32)
    settings, trainer_options = Options.split(pop_recipe(source.config) | options)
    config = settings.target(source.config)
    if os.path.isfile(name) and not settings.from_scratch:
        raise TaperedError(f"{name} is a config or a recipe, with no weights. Pass --from-scratch.")
    inputs = [name, settings.tokenizer or name, *local_paths(data), *local_paths(settings.eval_data)]
    folder = RunFolder(out, inputs, resume, overwrite)
    if settings.eval_data is None and trainer_options.get("eval_strategy", "no") != "no":
        raise TaperedError("eval_strategy needs text to score. Give --eval-data.")
    arguments = training_arguments(folder.path, settings.device, settings.dtype, trainer_options)
    if arguments.world_size == 1:
        # In float32: the weights and, unless they are frozen, their gradients and two Adam moments.
        needed = (4 if settings.lora else 16) * count_parameters(empty_model(config))
        require_memory("Training", needed, arguments.device, "Use --lora, a smaller model or several devices.")

    with folder.staged() if arguments.should_save else contextlib.nullcontext() as result:
        tokenizer = _tokenizer(source, data, config, settings)
        origin = Origin() if settings.from_scratch else source.origin
        trainer = _trainer(source, data, config, settings, arguments, tokenizer, folder)
        report, rows = _run(trainer, folder), trainer.train_dataset
        del trainer  # its model and optimiser, before the result is loaded
        if result is None:
            return None
        final = _final_model(source, config, settings, folder.staging / "trained", result)
        if settings.answers_only:
            rows.teach_ends(final.generation_config)
        final.save_pretrained(result, max_shard_size=SHARD_SIZE)
        tokenizer.save_pretrained(result)
        command = command or describe_call("tapered.train", name, out, data=data, **options)
        write_card(result, str(out), final.config, origin, command, str(report))
    return report


def _trainer(
    source: Source,
    data: DataLike,
    config: Config,
    settings: Options,
    arguments: TrainingArguments,
    tokenizer: Tokenizer,
    folder: RunFolder,
) -> TaperedTrainer:
    windows, held_out = _read(data, tokenizer, config, settings), None
    if settings.eval_data is not None:
        held_out = _read(settings.eval_data, tokenizer, config, settings)
        if held_out.fingerprint() == windows.fingerprint():
            raise TaperedError("The evaluation text is the training text. Give --eval-data that is held out.")

    set_seed(arguments.seed)
    model = _starting_model(source, config, settings)
    job = _describe_job(model, settings, windows, arguments)
    folder.check_same_job(job)
    model = add_adapters(model, settings.lora_rank) if settings.lora else model
    arguments.distributed_state.wait_for_everyone()  # every process has checked the folder before one writes to it
    if arguments.should_save:
        folder.begin(job)
    callbacks = [TokenizerSaver(tokenizer)]
    return TaperedTrainer(model, arguments, pad, train_dataset=windows, eval_dataset=held_out, callbacks=callbacks)


def _read(data: DataLike, tokenizer: Tokenizer, config: Config, settings: Options) -> PackedWindows | Examples:
    if settings.answers_only:
        return read_examples(data, tokenizer, config, settings.seq_len)
    length = window_length(settings.seq_len, config)
    return PackedWindows.of(tokenize(data, tokenizer, config.vocab_size), length)


def _tokenizer(source: Source, data: DataLike, config: Config, settings: Options) -> Tokenizer:
    if not settings.from_scratch:
        return source.tokenizer
    given = source.find_tokenizer() if settings.tokenizer is None else load_tokenizer(settings.tokenizer)
    tokenizer = train_tokenizer(data, config.vocab_size) if given is None else given
    adopt_special_tokens(config, tokenizer)
    return tokenizer


def _describe_job(
    model: Model, settings: Options, windows: PackedWindows | Examples, arguments: TrainingArguments
) -> dict[str, Any]:
    """What must stay the same for a checkpoint's weights and place in the data to mean anything."""
    config = model.config
    return {
        "source": settings.from_scratch or fingerprint(model),
        "optimiser": [arguments.optim, arguments.learning_rate, arguments.lr_scheduler_type, arguments.weight_decay],
        "shape": [config.model_type, config.widths, config.dwa_dilation, config.dwa_period, config.depth_sampler],
        "LoRA setting": settings.lora and settings.lora_rank,
        "data": windows.fingerprint(),
        "batch": [getattr(windows, "length", None), _windows_per_step(arguments)],
        "seed": [arguments.seed, arguments.data_seed],
    }


def _windows_per_step(arguments: TrainingArguments) -> int:
    return arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size


def _starting_model(source: Source, config: Config, settings: Options) -> Model:
    if settings.from_scratch:
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    return own_weights(rebuild(source.model, copy.deepcopy(config)))


def _run(trainer: TaperedTrainer, folder: RunFolder) -> TrainingReport:
    metrics = trainer.train(resume_from_checkpoint=folder.checkpoint and str(folder.checkpoint)).metrics
    if not all(parameter.isfinite().all() for parameter in trainer.model.parameters()):
        raise TaperedError("Training diverged: the weights are not finite. Lower the learning rate.")
    state, windows = trainer.state, trainer.train_dataset
    eval_loss = None if trainer.eval_dataset is None else trainer.evaluate()["eval_loss"]
    trainer.save_whole(folder.staging / "trained")

    per_step = _windows_per_step(trainer.args)
    epochs, steps = divmod(state.global_step, math.ceil(len(windows) / per_step))
    logged = [entry["loss"] for entry in state.log_history if "loss" in entry] or [metrics["train_loss"]]
    tokens = (epochs * len(windows) + steps * per_step) * windows.token_count // len(windows)
    is_telescopic = trainer.model.config.depth_sampler is not None
    return TrainingReport(state.global_step, tokens, metrics["train_runtime"], logged[-1], is_telescopic, eval_loss)


def _final_model(source: Source, config: Config, settings: Options, trained: Path, result: Path) -> Model:
    """Read back from what Trainer saved, since under FSDP no process holds the whole model."""
    if settings.lora:
        model = merge_adapters(_starting_model(source, config, settings), trained)
        (result / "adapter").mkdir(parents=True)
        for file in trained.glob("adapter_*"):
            file.rename(result / "adapter" / file.name)
    else:
        model = load_model(trained)
    model.config.use_cache = config.use_cache  # Trainer turns it off
    return model.to(config.dtype or torch.float32)
