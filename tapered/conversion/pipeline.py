"""The stages of a conversion, in order: measure, resize, heal, fit the exits."""

import copy
import functools
import hashlib
import math
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ..checkpoint.loading import changes_dwa, fingerprint, load_model, own_weights, rebuild
from ..checkpoint.output import KEEP
from ..data import Split, tokenize
from ..devices import Compute
from ..errors import TaperedError
from ..inference.losses import exit_losses
from ..progress import progress
from ..training.arguments import check_trainer_device
from .calibration import as_split, write_rows
from .healing import heal
from .lens_fitting import fit_lens
from .measuring import allocate, cost_curves
from .options import Options
from .planning import Plan
from .report import Report
from .resizing import grow_layers, shrink_layers
from .resources import check_resources
from .streaming import BATCH_TOKENS, WeightStore, streamed

_HELD_OUT_TOKENS = 4096
_TEXT_SHARE = 0.25


class Conversion:
    """One conversion. Making it checks the options and reads the data, so faults show before the weights load."""

    def __init__(self, source_config: Any, options: Options, tokenizer: Any, out: Path | None = None) -> None:
        self.options, self.target = options, options.target(source_config)
        self.compute = Compute.pick(options.device, options.dtype)
        if options.heal_tokens:
            check_trainer_device(self.compute.device)
        self.samples, self.length = options.window_shape(source_config)
        self.held_out = max(1, _HELD_OUT_TOKENS // self.length)
        self._text: Split | None = None
        if options.data is not None:
            tokens = tokenize(options.data, tokenizer, source_config.vocab_size)
            self._text = tokens.split(self.samples, self.length, self.held_out)
        windows = self.samples if self._text is None else len(self._text.calibration_starts)
        check_resources(source_config, self.target, options, windows * self.length, self.compute.device, out)

    def run(self, source: Any, work: Path | None = None) -> tuple[Any, Report]:
        """The result shares unchanged weights with `source`. With a `work` folder, the changed ones are on disk."""
        started, options = time.monotonic(), self.options
        self.source, self.work = source, work
        changes_dwa(source, self.target)  # refuses now what the last step would
        with torch.random.fork_rng(devices=[self.compute.device] if self.compute.device.type == "cuda" else []):
            model = self._resize_or_resume()
            report = Report(Plan.between(source.config, self.target), own_text=options.data is None)
            if self._text is not None or options.heal_tokens:
                report.held_out_tokens = self.text.held_out[:, 1:].numel()
                report.losses = {"source": self._loss(source), "converted": self._loss(model)}
            if options.heal_tokens:
                healed = self._heal(model)
                report.losses["healed"] = self._loss(healed)
                report.healing_kept = report.losses["healed"] < report.losses["converted"]
                model = healed if report.healing_kept else model
            if options.exit_lens:
                model = self._add_lens(model, report)
        report.untrained_sampler = self.target.depth_sampler is not None and self.target.depth_sampler_unused
        report.seconds = time.monotonic() - started
        return model, report

    @property
    def text(self) -> Split:
        """The data, or else text that the source writes when it is first needed."""
        if self._text is None:
            held_out = min(self.held_out // 2 + 1, self.samples)
            count = max(self.samples, math.ceil(self.options.heal_tokens / self.length)) + held_out
            self._text = as_split(self._written_rows(count), self.samples, held_out)
        return self._text

    def _written_rows(self, count: int) -> torch.Tensor:
        saved = self._resume_folder and self._resume_folder / "text.safetensors"
        if saved and saved.exists():
            return load_file(saved)["rows"].clone()
        torch.manual_seed(self.options.seed)
        rows = write_rows(self.source, count, self.length, self.compute)
        if saved:
            saved.parent.mkdir(parents=True, exist_ok=True)
            save_file({"rows": rows}, saved)
        return rows

    def _calibration(self) -> torch.Tensor:
        """The windows for a stage. Each stage starts from the seed, whether or not those before it were resumed."""
        windows = self.text.calibration
        torch.manual_seed(self.options.seed)
        return windows

    @torch.no_grad()
    def _resize(self) -> Any:
        source, target, store = self.source, self.target, WeightStore(self.work)
        if self.options.is_measured and self.options.budget == 1:
            target.intermediate_size = source.config.widths  # moving a trained neuron can only lose
        elif self.options.is_measured:
            target.intermediate_size = allocate(
                cost_curves(source, self._calibration(), self.compute), sum(target.widths)
            )
        cut = [old for old, new in zip(source.config.widths, target.widths, strict=True) if new < old]
        if cut:
            windows = self._calibration()
            if windows.numel() < 2 * max(cut):
                warnings.warn(
                    f"{windows.numel():,} calibration tokens are few for {max(cut):,} neurons. "
                    "More text, or a larger --samples, would give a better model.",
                    stacklevel=1,
                )
            shrink_layers(source, target.widths, windows, self.compute, store)
        torch.manual_seed(self.options.seed)
        grow_layers(source, target.widths, store)
        return rebuild(source, target, store.tensors)

    @functools.cached_property
    def _resume_folder(self) -> Path | None:
        """For healing. It is named after all that decides the result, so that only the same job resumes from it."""
        if self.work is None or not self.options.heal_tokens:
            return None
        job = hashlib.sha256(f"{replace(self.options, data=None)} {fingerprint(self.source)}".encode())
        if self.options.data is not None:
            job.update(self.text.tokens.ids.data)
        return self.work / KEEP / job.hexdigest()[:16]

    def _resize_or_resume(self) -> Any:
        if (folder := self._resume_folder) is None:
            return self._resize()
        if not (folder / "converted").exists():
            self._resize().save_pretrained(folder / "saving")
            (folder / "saving").rename(folder / "converted")
        model = load_model(folder / "converted")
        self.target.intermediate_size = model.config.widths
        return model

    def _heal(self, model: Any) -> Any:
        student, teacher = (own_weights(rebuild(m, copy.deepcopy(m.config))).float() for m in (model, self.source))
        options = self.options
        share = 0.0 if options.data is None else _TEXT_SHARE  # written text knows nothing that the teacher does not
        with tempfile.TemporaryDirectory() as scratch:
            folder = self._resume_folder or Path(scratch)
            heal(student, teacher, self.text, options.heal_tokens, share, self.compute, folder, options.seed)
        trained = {name: p.detach().to("cpu", model.dtype) for name, p in student.named_parameters() if p.requires_grad}
        return rebuild(model, model.config, trained)

    @torch.no_grad()
    def _add_lens(self, model: Any, report: Report) -> Any:
        offsets = fit_lens(model, self._calibration(), self.compute)
        if not offsets.isfinite().all():
            raise TaperedError(f"The lens does not fit in {model.dtype}. Save the source in bfloat16 or float32.")
        model = rebuild(model, model.config, {f"{model.base_model_prefix}.lens.offsets": offsets})
        layers = model.config.num_hidden_layers
        report.lens_parameters = offsets.numel()
        report.exit_losses = self._losses(model, sorted({max(1, round(layers * s)) for s in (0.25, 0.5, 0.75, 0.9)}))
        return model

    def _loss(self, model: Any) -> float:
        layers = model.config.num_hidden_layers
        return self._losses(model, [layers])[layers]

    def _losses(self, model: Any, depths: list[int]) -> dict[int, float]:
        batches = self.text.held_out.split(max(1, BATCH_TOKENS // self.text.length))
        with streamed(model, self.compute.device):
            return exit_losses(model, progress("Scoring", batches, unit="batch"), depths, self.compute.device)
