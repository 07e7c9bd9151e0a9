"""A conversion, as a line of stages: choose the shape, cut, heal, fit the lens."""

import contextlib
import hashlib
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

from ..aliases import Config, Model, Tokenizer
from ..checkpoint.loading import fingerprint, load_model
from ..checkpoint.output import KEEP
from ..configuration.sizes import with_layers
from ..devices import Compute
from ..errors import TaperedError
from ..surgery.rebuilding import changes_dwa, rebuild, unshare_weights
from ..training.arguments import check_trainer_device
from .calibration import Text
from .cutting.layers import keep_layers, removal_order
from .cutting.resizing import resize
from .healing.distilling import heal_copy, healed
from .healing.gradual import GradualShrinking
from .healing.running import first_process_first, is_launched, process_count, save_cut, saved_layers
from .lens.fitting import with_lens
from .options import Options
from .report import Report
from .resources import check_resources
from .sizing.measuring import with_measured_widths
from .sizing.planning import Plan
from .task import Task

_LAYER_RANKING_WINDOWS = 8


class Conversion:
    """Making one checks the options and reads the data, so that faults show before the weights load."""

    def __init__(
        self, source_config: Config, options: Options, tokenizer: Tokenizer | None, out: Path | None = None
    ) -> None:
        self.options, self.target = options, options.target(source_config)
        self.compute = Compute.pick(options.device, options.dtype)
        if options.heal_tokens and process_count() == 1:
            check_trainer_device(self.compute.device)
            if is_launched():
                raise TaperedError("Several processes heal through a folder. Use tapered.convert_checkpoint.")
        self.data: Task | Text = (Task if options.answers_only else Text)(
            options, source_config, tokenizer, self.compute
        )
        check_resources(source_config, self.target, options, self.data.calibration_tokens, self.compute.device, out)

    def run(self, source: Model, work: Path | None = None) -> tuple[Model, Report]:
        """With a `work` folder, the result shares unchanged weights with `source`, and the others are on disk."""
        started, options, device = time.monotonic(), self.options, self.compute.device
        changes_dwa(source, self.target)  # refuses now what the last step would
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            contextlib.nullcontext(work / "scratch") if work else tempfile.TemporaryDirectory() as scratch,
        ):
            saved = Path(scratch)
            if work and options.heal_tokens:
                _say_if_resumed(saved := self._saved(source, work))
            if isinstance(self.data, Task):
                model, report = self._for_answers(source, self.data, saved)
            else:
                model, report = self._for_text(source, self.data, work, saved)
            report.lens_refitted = source.config.exit_lens and report.changes_outputs
            if options.exit_lens or report.lens_refitted:
                model, report.exit_losses = with_lens(model, self.data, self.compute)
                report.lens_parameters = model.base_model.lens.offsets.numel()
            if work is None:
                unshare_weights(model)  # before the files that it maps are removed
        report.untrained_sampler = self.target.depth_sampler is not None and self.target.depth_sampler_unused
        report.seconds = time.monotonic() - started
        return model, report

    def assist(self, source: Model, work: Path) -> None:
        """What the other processes do while the first is in `run`: their share of the healing."""
        saved = self._saved(source, work)
        if isinstance(self.data, Task):
            GradualShrinking(source, self.target, self.data, saved).run()
        else:
            model, _ = self._resumable_cut(source, self.data, work, saved)
            heal_copy(model, source, self.data, self.compute, saved)

    def _saved(self, source: Model, work: Path) -> Path:
        """A folder named for all that decides the result, so that only the same job resumes."""
        options = vars(self.options) | {"data": None, "eval_data": None, "is_measured": self.options.is_measured}
        digest = hashlib.sha256(f"{options} {process_count()} {fingerprint(source)}".encode())
        digest.update(self.data.fingerprint())
        return work / KEEP / digest.hexdigest()[:16]

    def _for_answers(self, source: Model, task: Task, saved: Path) -> tuple[Model, Report]:
        stage, scores = "healed" if self.options.heal_tokens else "converted", {"source": task.score(source)}
        if self.options.heal_tokens or self.target.widths != source.config.widths:
            shrinking = GradualShrinking(source, self.target, task, saved)
            shrinking.run()
            model, layers = shrinking.result()
            scores[stage] = task.score(model)
        else:
            model, layers, scores[stage] = rebuild(source, self.target), None, scores["source"]
        task.training.teach_ends(model.generation_config)
        report = Report(Plan.between(source.config, model.config, layers), held_out_tokens=scores[stage].tokens)
        report.losses = {name: [*score.losses.values()][-1] for name, score in scores.items()}
        report.matches = {name: score.matches for name, score in scores.items()}
        report.healing_kept, report.held_out_of_data = (stage == "healed") or None, self.options.eval_data is None
        return model, report

    def _for_text(self, source: Model, text: Text, work: Path | None, saved: Path) -> tuple[Model, Report]:
        heals, text.writer = bool(self.options.heal_tokens), source
        model, layers = self._resumable_cut(source, text, work, saved) if heals else self._cut(source, text, work)
        report = Report(Plan.between(source.config, model.config, layers), own_text=self.options.data is None)
        if text.is_read or heals:
            report.held_out_tokens = text.split.held_out[:, 1:].numel()
            report.losses = {"source": text.loss(source), "converted": text.loss(model)}
        if heals:
            heal_copy(model, source, text, self.compute, saved)
            report.losses["healed"] = text.loss(candidate := healed(model, saved))
            report.healing_kept = report.losses["healed"] < report.losses["converted"]
            model = candidate if report.healing_kept else model
        return model, report

    def _cut(self, source: Model, text: Text, work: Path | None) -> tuple[Model, list[int]]:
        """The model, and the index in the source of each of its layers."""
        layers, target = list(range(source.config.num_hidden_layers)), self.target
        if surplus := len(layers) - target.num_hidden_layers:
            windows = text.calibration()[:_LAYER_RANKING_WINDOWS].split(1)
            layers = sorted(set(layers) - set(removal_order(source, windows, self.compute.device)[:surplus]))
            target = self.options.finished(with_layers(source.config, layers), target.widths)
            source = keep_layers(source, layers)
        if self.options.is_measured:
            target = with_measured_widths(source, target, text, self.compute)
        return resize(source, target, text, self.compute, work), layers

    def _resumable_cut(self, source: Model, text: Text, work: Path | None, saved: Path) -> tuple[Model, list[int]]:
        text.writer, text.folder = source, saved
        with first_process_first():
            if not (saved / "converted").exists():
                save_cut(*self._cut(source, text, work), saved / "converted")
            _ = text.split  # written text is saved, for the other processes to read
        model = load_model(saved / "converted")
        model.name_or_path, model.generation_config = source.name_or_path, source.generation_config
        return model, saved_layers(saved / "converted")


def _say_if_resumed(saved: Path) -> None:
    if saved.exists():
        print("Resuming the healing that an earlier run began.", file=sys.stderr)
    elif any(saved.parent.glob("*")):
        warnings.warn(
            "An earlier run into this output had another source, data or options, so this one starts afresh. "
            "Until this one ends, the earlier command can still be resumed.",
            stacklevel=1,
        )
