"""A conversion, as a line of stages: choose the shape, cut, heal, fit the lens."""

import hashlib
import time
from dataclasses import replace
from pathlib import Path

import torch

from ..aliases import Config, Model, Tokenizer
from ..checkpoint.loading import changes_dwa, fingerprint, load_model
from ..checkpoint.output import KEEP
from ..devices import Compute
from ..training.arguments import check_trainer_device
from .calibration import Text
from .cutting.resizing import resize
from .healing import healed
from .lens.fitting import with_lens
from .options import Options
from .report import Report
from .resources import check_resources
from .sizing.measuring import with_measured_widths
from .sizing.planning import Plan


class Conversion:
    """Making one checks the options and reads the data, so that faults show before the weights load."""

    def __init__(
        self, source_config: Config, options: Options, tokenizer: Tokenizer | None, out: Path | None = None
    ) -> None:
        self.options, self.target = options, options.target(source_config)
        self.compute = Compute.pick(options.device, options.dtype)
        if options.heal_tokens:
            check_trainer_device(self.compute.device)
        self.text = Text(options, source_config, tokenizer, self.compute)
        check_resources(source_config, self.target, options, self.text.calibration_tokens, self.compute.device, out)

    def run(self, source: Model, work: Path | None = None) -> tuple[Model, Report]:
        """The result shares unchanged weights with `source`. With a `work` folder, the changed ones are on disk."""
        started, options, text, compute = time.monotonic(), self.options, self.text, self.compute
        changes_dwa(source, self.target)  # refuses now what the last step would
        saved = work / KEEP / self._job(source) if work and options.heal_tokens else None
        text.writer, text.folder = source, saved
        with torch.random.fork_rng(devices=[compute.device] if compute.device.type == "cuda" else []):
            model = self._cut(source, work, saved)
            report = Report(Plan.between(source.config, model.config), own_text=options.data is None)
            if text.is_read or options.heal_tokens:
                report.held_out_tokens = text.split.held_out[:, 1:].numel()
                report.losses = {"source": text.loss(source), "converted": text.loss(model)}
            if options.heal_tokens:
                candidate, report.losses["healed"] = healed(model, source, text, compute, saved)
                report.healing_kept = report.losses["healed"] < report.losses["converted"]
                model = candidate if report.healing_kept else model
            if options.exit_lens:
                model, report.exit_losses = with_lens(model, text, compute)
                report.lens_parameters = model.base_model.lens.offsets.numel()
        report.untrained_sampler = self.target.depth_sampler is not None and self.target.depth_sampler_unused
        report.seconds = time.monotonic() - started
        return model, report

    def _job(self, source: Model) -> str:
        """A name for all that decides the result, so that only the same job resumes."""
        job = hashlib.sha256(f"{replace(self.options, data=None)} {fingerprint(source)}".encode())
        job.update(self.text.split.tokens.ids.data if self.text.is_read else b"")
        return job.hexdigest()[:16]

    def _cut(self, source: Model, work: Path | None, saved: Path | None) -> Model:
        if saved is None or not (saved / "converted").exists():
            target = self.target
            if self.options.is_measured:
                target = with_measured_widths(source, target, self.text, self.compute)
            model = resize(source, target, self.text, self.compute, work)
            if saved is None:
                return model
            model.save_pretrained(saved / "saving")
            (saved / "saving").rename(saved / "converted")
        return load_model(saved / "converted")
