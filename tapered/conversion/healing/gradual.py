"""Shrinking that learns as it goes: cut a little, refit, train on the task, and cut again."""

import copy
import functools
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...aliases import Config, Model
from ...checkpoint.loading import load_model
from ...checkpoint.output import remove
from ...configuration.counting import Scheduled
from ...configuration.sizes import with_layers
from ...data.examples import Examples, SimilarLengths, pad
from ...errors import TaperedError
from ...surgery.rebuilding import rebuild, unshare_weights
from ..cutting.for_answers import cut
from ..cutting.layers import keep_layers, removal_order
from ..sizing.measuring import allocate
from ..task import Task
from . import running
from .matching import MatchingTrainer, Teacher

_RELATIVE_RATE = 5e-3
_STEP_TOKENS = 1024  # at most on average, in rows that number a power of two
_PASS_TOKENS = 4096  # a step that long rows would take past this is made in several passes
_MOST_CUTS, _CUTS_PER_E_FOLD = 6, 3.2
_SHARE_BETWEEN_CUTS = 0.1  # of all steps
_WARMUP_STEPS = 8
_EARLINESS = 1.5  # the first neurons are the cheapest to lose, and a model that is small early trains faster


@dataclass(frozen=True)
class Stage:
    progress: float  # how much of the way to the target its cut goes, on a log scale
    steps: range  # of the training that follows


def plan_stages(steps: int, remaining_share: float) -> list[Stage]:
    """A deeper cut is made in more parts. At least half of the steps come after the last."""
    between = int(_SHARE_BETWEEN_CUTS * steps)
    cuts = min(_MOST_CUTS, max(1, math.ceil(-_CUTS_PER_E_FOLD * math.log(remaining_share)))) if between else 1
    bounds = [*(between * index for index in range(cuts)), steps]
    return [Stage(1 - (1 - (i + 1) / cuts) ** _EARLINESS, range(bounds[i], bounds[i + 1])) for i in range(cuts)]


def plan_batches(rows: Examples, tokens: int, seed: int) -> list[np.ndarray]:
    """The rows of every step, until they hold `tokens`."""
    wanted = 2 ** int(math.log2(max(1, min(len(rows), _STEP_TOKENS / rows.lengths.mean()))))
    size = running.rows_for_each_process(wanted) * running.process_count()
    sampler, batches = SimilarLengths(rows.lengths, size, seed), []
    while tokens > 0:
        for batch in np.resize(list(sampler), (max(1, len(rows) // size), size)):
            if tokens > 0:
                batches.append(batch)
                tokens -= int(rows.lengths[batch].sum())
        sampler.set_epoch(sampler.epoch + 1)
    return batches


class GradualShrinking:
    """Each stage starts from a checkpoint in `folder`, so a killed run goes on from where it was."""

    def __init__(self, source: Model, target: Config, task: Task, folder: Path) -> None:
        self.source, self.target, self.task, self.folder = source, target, task, folder
        self.options, self.compute = task.options, task.compute
        self.batches = plan_batches(task.training, self.options.heal_tokens, self.options.seed)
        self.stages = plan_stages(len(self.batches), min(1, sum(target.widths) / sum(source.config.widths)))

    def run(self) -> None:
        for index in range(len(self.stages)):
            with running.first_process_first():
                is_past = any(self._start(later).exists() for later in range(index + 1, len(self.stages)))
                if not is_past and not self._start(index).exists():
                    self._cut(index)
            if self.batches and not is_past:
                self._train(index)

    def result(self) -> tuple[Model, list[int]]:
        """The model in the source's dtype, and the index in the source of each of its layers."""
        last = self._start(len(self.stages) - 1)
        model = unshare_weights(load_model(running.trained_folder(last) if self.batches else last, self.source.dtype))
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise TaperedError(f"The weights are not finite in {self.source.dtype}. Save the source in bfloat16.")
        layers = self._layers(len(self.stages) - 1)["present"]
        config = self.options.finished(with_layers(self.source.config, layers), model.config.widths)
        model.generation_config, model.name_or_path = self.source.generation_config, self.source.name_or_path
        return rebuild(model, config), layers

    def _start(self, index: int) -> Path:
        return self.folder / f"stage-{index}"

    def _layers(self, index: int) -> dict[str, list[int]]:
        return running.saved_layers(self._start(index))

    def _first_layers(self) -> dict[str, list[int]]:
        """The source's layers, and those that are to go, in order."""
        count, leaving = self.source.config.num_hidden_layers, []
        if surplus := count - self.target.num_hidden_layers:
            rows = self.task.calibration_rows(0)
            unpadded = [rows[index]["input_ids"][None] for index in range(min(64, len(rows)))]
            leaving = removal_order(self.source, unpadded, self.compute.device)[:surplus]
        return {"present": list(range(count)), "leaving": leaving}

    def _cut(self, index: int) -> None:
        if index == 0:
            model, layers = rebuild(self.source, copy.deepcopy(self.source.config)), self._first_layers()
        else:
            model, layers = load_model(running.trained_folder(self._start(index - 1))), self._layers(index - 1)
        progress, leaving = self.stages[index].progress, layers["leaving"]
        present = [layer for layer in layers["present"] if layer not in leaving[: round(progress * len(leaving))]]
        model = keep_layers(model, [layers["present"].index(layer) for layer in present])
        if len(present) == self.target.num_hidden_layers:  # DWA belongs to the layers that stay, and trains with them
            config = copy.deepcopy(model.config)
            config.dwa_dilation, config.dwa_period = self.target.dwa_dilation, self.target.dwa_period
            model = rebuild(model, config)
        model = unshare_weights(model).to(self.compute.device, torch.float32)
        choose = functools.partial(self._widths, progress=progress, present=present, leaving=leaving)
        torch.manual_seed(self.options.seed)
        cut(model, self.task.calibration_rows(index), choose, self.compute)
        running.save_cut(model, layers | {"present": present}, self._start(index))
        remove(self._start(index - 1))

    def _widths(self, costs: list[torch.Tensor], progress: float, present: list[int], leaving: list[int]) -> list[int]:
        """Each layer's share of the way to its goal, or for the measured schedule their sum, spent by the costs."""
        staying = [layer for layer in present if layer not in leaving]
        goals, multiple = dict(zip(staying, self.target.widths, strict=True)), self.options.multiple(self.source.config)
        widths = []
        for layer in present:
            start, goal = self.source.config.widths[layer], goals.get(layer, min(self.target.widths))
            widths.append(max(goal, round(start * (goal / start) ** progress)))
        if not self.options.is_measured:
            return widths
        scheduled = Scheduled(with_layers(self.source.config, present))
        total, round_all = sum(scheduled.of(widths)), self.options.rounds_every_width
        return scheduled.filled(allocate(scheduled.of(costs), total, multiple, round_all))

    @functools.cached_property
    def _teacher(self) -> Teacher:
        teacher = unshare_weights(rebuild(self.source, copy.deepcopy(self.source.config)))
        teacher = teacher if teacher.dtype == self.compute.dtype else teacher.float()
        return Teacher(teacher.to(self.compute.device), self.options.heal_tokens > self.task.training.token_count)

    def _train(self, index: int) -> None:
        steps, is_last = self.stages[index].steps, index == len(self.stages) - 1
        student = unshare_weights(load_model(self._start(index)))
        running.prepare_student(student)
        own, longest = running.rows_for_each_process(len(self.batches[0])), self.task.training.lengths.max()
        at_once = max(count for count in range(1, own + 1) if own % count == 0 and (count - 1) * longest < _PASS_TOKENS)
        settings = {
            "per_device_train_batch_size": at_once,
            "gradient_accumulation_steps": own // at_once,
            "train_sampling_strategy": "sequential",
            "learning_rate": _RELATIVE_RATE * running.typical_weight(self.source),
            "lr_scheduler_type": "linear" if is_last else "constant_with_warmup",
            "warmup_steps": min(_WARMUP_STEPS, len(steps) // 2),
            "save_steps": running.save_interval(len(self.batches)),
            "adam_beta2": 0.95,
            "seed": self.options.seed,
        }
        if running.is_first_process():
            size = f"{student.num_parameters() / self.source.num_parameters():.3f}"
            left = f"{len(self.batches) - steps.start:,} steps left in all"
            print(f"Stage {index + 1} of {len(self.stages)}: training at size {size}, {left}", file=sys.stderr)
        arguments = running.healing_arguments(self._start(index), self.compute, len(steps), settings)
        rows = self.task.training.select(np.concatenate(self.batches[steps.start : steps.stop]))
        trainer = MatchingTrainer(student, arguments, data_collator=pad, train_dataset=rows)
        trainer.teacher, trainer.layers = self._teacher, self._layers(index)["present"]
        trainer.model_accepts_loss_kwargs = False  # its loss is a mean, which Trainer must average over the passes
        running.run(trainer)
