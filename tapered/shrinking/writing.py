"""The end of a run: the verdict, and the files of the result."""

import os
from dataclasses import replace
from pathlib import Path

from ..aliases import Model, Name
from ..checkpoint.contents import REPORT
from ..checkpoint.history import Step, learned_task, public_name
from ..checkpoint.loading import load_tokenizer
from ..checkpoint.output import KEEP, keep_work, staged, work_folder
from ..checkpoint.repository import Repository
from ..checkpoint.saving import Writer
from ..conversion.cut import Cut
from ..conversion.sizing.planning import Plan
from . import verdict
from .course import Course
from .descent import Descent
from .page import render
from .report import ShrinkReport
from .search import Ending
from .serving import judging_command, serving_commands

_TUNED_PLACE = "tuned-to.txt"


def write_result(descent: Descent, writer: Writer, step: Step, result: Path, tuned_to: Name | None) -> ShrinkReport:
    job = descent.job
    model, layers, course = descent.result()
    report = _report(descent, model, layers, course, step)
    report.page = str(Path(writer.name, REPORT))
    if not report.is_met and report.ending == Ending.LIMIT:
        report.work = os.path.relpath(work_folder(job.out))
        keep_work(job.out)
    compared = job.source.name if report.untuned_score is None else tuned_to or "TUNED_MODEL"
    report.judging = judging_command(writer.name, compared, report.metric)
    report.commands = serving_commands(model.config, writer.name, job.source.is_multimodal)

    writer.adopt(job.readings["data"], job.options.template_options)
    writer.drops_system_prompt = job.options.drop_system_prompt
    if course.tokens is not None and job.ladder.trimming is not None:
        files = Repository(job.ladder.trimming.folder)
        writer.replace_tokenizer(load_tokenizer(files, model.config.to_stock()), files)
    step.data[0]["special_tokens"] = course.special_tokens()
    writer.write(model, result, replace(step, figures=report.figures(), results=report.table(), notes=report.notes()))
    (result / REPORT).write_text(render(report, public_name(job.source.name)), encoding="utf-8")
    report.seconds = descent.workshop.limits.seconds_spent
    return report


def _report(descent: Descent, model: Model, layers: list[int], course: Course, step: Step) -> ShrinkReport:
    job = descent.job
    journal = descent.journal
    prepared = descent.prepared
    assert journal.ending is not None
    was_tuned = journal.best_tuning is not None
    earlier_task = learned_task(job.source.earlier_steps()) or {}
    holds_out_labels = job.split.has_labels and job.options.eval_data is None
    return ShrinkReport(
        Plan.between(job.source.config, model.config, layers),
        verdict.compare(job, model, course.encoder, *prepared.verdict),
        job.options,
        job.setting.metric.name,
        job.setting.metric.title,
        journal.legs,
        descent.search.best(journal.legs),
        journal.ending,
        training_rows=len(prepared.training),
        search_rows=len(prepared.search),
        goes_by_labels=job.split.has_labels,
        source_speed=verdict.speed(job, descent.source, job.encoder),
        speed=verdict.speed(job, model, course.encoder),
        untuned_score=journal.untuned.score if was_tuned and journal.untuned is not None else None,
        source_knows_rows=holds_out_labels and earlier_task.get("names") == step.data[0]["names"],
    )


def write_tuned(descent: Descent, step: Step, folder: Path) -> None:
    """`folder` was checked before the work began."""
    job = descent.job
    source = job.source
    writer = Writer(source, source.tokenizer, source.tokenizer_files, folder)
    writer.adopt(job.readings["data"], job.options.template_options)
    note = "This is the full-size model that the command tuned before it shrank it."
    facts = replace(job.readings["data"], drops_system_prompt=False).facts()
    data = {"role": "data", "names": step.data[0]["names"], **facts}
    tuning = Step("train", step.source, data=[data], notes=[note], typed=step.command_line())
    (work_folder(job.out) / KEEP / _TUNED_PLACE).write_text(str(folder))
    with staged(folder, overwrite=True) as result:
        writer.write(Cut.whole(descent.source).in_dtype(source.config.dtype or descent.source.dtype), result, tuning)


def has_written_tuned(out: Path, folder: Path) -> bool:
    """Whether what `folder` holds is from the run into `out` that is now being resumed."""
    note = work_folder(out) / KEEP / _TUNED_PLACE
    return note.is_file() and note.read_text() == str(folder)
