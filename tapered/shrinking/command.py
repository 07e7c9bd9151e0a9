"""`tapered.shrink` and `tapered shrink`."""

import contextlib
import time
from pathlib import Path
from typing import Any, Unpack

import torch

from ..aliases import Name
from ..checkpoint.history import Step
from ..checkpoint.output import check_output, staged, work_folder
from ..checkpoint.saving import Writer
from ..checkpoint.source import Source
from ..conversion.processes import is_first_process, is_launched, together, wait_for_all
from ..conversion.resuming import abandon_job, begin_job
from ..data import DataLike, local_paths
from ..errors import TaperedError
from .descent import Descent
from .job import Job
from .options import Options, ShrinkOptions
from .preparing import Preparation
from .report import ShrinkReport
from .tuning import Tuning, tuning_rows
from .workshop import Workshop
from .writing import has_written_tuned, write_result, write_tuned


def shrink(
    name: Name,
    out: Name,
    data: DataLike,
    *,
    tuned_to: Name | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    **options: Unpack[ShrinkOptions],
) -> ShrinkReport | None:
    """Write the smallest model that answers `data` as this one does, with a card and `report.html`.

    A missed target raises no error: see the report's `is_met`. After a kill, the same call resumes. Under a launcher
    all processes heal together, and only the first returns a report.

    Args:
        name: A Hub name or a folder, of a model or a PEFT adapter. It takes `revision` and `subfolder`.
        trust_remote_code: Run the checkpoint's own code, which only an architecture of a user's own needs.
        out: The folder to write. `overwrite` allows it to hold files, and replaces those of a checkpoint.
        data: Prompts or chats, with their answers or without.
        tuned_to: A folder for the full-size model, if it has to be tuned first.
        options: The fields of `tapered.shrinking.Options`.
    """
    started = time.monotonic()
    for unknown in options.keys() - ShrinkOptions.__annotations__.keys():
        raise TaperedError(f"shrink has no option {unknown}. See tapered.shrinking.Options.")
    settings = Options(**options)
    source = Source(name, None, revision, subfolder, whole=True, trust_remote_code=trust_remote_code)
    if source.adapter is not None:
        source.dtype = torch.float32  # 16 bits would round away part of what the adapter changes
    inputs = [*source.folders, *local_paths(data), *local_paths(settings.eval_data)]
    folder = check_output(out, inputs, overwrite)
    tuned_folder = None if tuned_to is None else _checked_beside(folder, tuned_to, inputs, overwrite)
    writer = Writer(source, source.tokenizer, source.tokenizer_files, out)

    with together(settings.device) if is_launched() else contextlib.nullcontext():
        job = Job(source, data, settings, folder)
        step = _step_of(job, data, {**options, "trust_remote_code": trust_remote_code or None})
        if not is_first_process():
            wait_for_all()
            _search(job, started)
            return None
        with staged(folder, overwrite, job=step.job(data, settings.eval_data)) as result, torch.random.fork_rng([]):
            wait_for_all()  # the others may use the work folder, now that it is cleared
            descent = _search(job, started)
            report = write_result(descent, writer, step, result, tuned_to)
            if tuned_folder is not None and report.untuned_score is not None:
                write_tuned(descent, step, tuned_folder)
            del descent  # its models map files of the work folder, which Windows and NFS could not remove
    return report


def _checked_beside(folder: Path, other: Name, inputs: list[Path], overwrite: bool) -> Path:
    path = check_output(other, inputs, overwrite or has_written_tuned(folder, Path(other).resolve()))
    if path.is_relative_to(folder) or folder.is_relative_to(path):
        raise TaperedError("The result and the tuned model would be in one folder. Give --tuned-to another.")
    return path


def _step_of(job: Job, data: DataLike, given: dict[str, Any]) -> Step:
    if "metric" in given:
        given["metric"] = job.setting.metric.name
    step = Step.of("shrink", job.source.files, given)
    step.add_data("data", data, job.readings["data"])
    step.add_data("eval_data", job.options.eval_data, job.readings.get("eval_data"))
    return step


def _search(job: Job, started: float) -> Descent:
    """All of the work that every process has a part in."""
    job.source.scratch = work_folder(job.out)
    model = job.source.model
    folder = job.folder(model)
    if is_first_process():
        begin_job(folder, job.date)
    workshop = Workshop(job, folder, started)
    rows = tuning_rows(job.split)
    if rows is not None and job.options.tune:
        model = Tuning(workshop, model, rows).run()
    try:
        prepared = Preparation(workshop, model)
    except TaperedError:
        has_work = bool(workshop.journal.tunings or workshop.journal.verdict_seconds)
        if is_first_process() and not has_work:
            abandon_job(folder)
        raise
    descent = Descent(workshop, prepared)
    descent.run()
    return descent
