"""The folder in which a job's work outlives a kill."""

import sys
import warnings
from pathlib import Path

from ..checkpoint.output import KEEP, remove, work_folder
from ..data.template_options import today

_DATE_FILE = "date.txt"


def job_date(out: Path | None) -> str:
    """Today, or the day of an earlier run. A chat template may print it, and a resumed run must read the same rows."""
    path = None if out is None else work_folder(out) / KEEP / _DATE_FILE
    return (path.read_text() if path is not None and path.is_file() else "") or today()


def begin_job(folder: Path, date: str) -> None:
    """Make the job's folder, and say what an earlier run has left."""
    if any(folder.glob("*")):
        print("Resuming an earlier run, from the last answers, round or checkpoint that it saved.", file=sys.stderr)
    elif any(folder.parent.glob("*/*")):
        warnings.warn(
            "An earlier run into this output had another source, data or options, so this one starts afresh. "
            "Until this one ends, the earlier command can still be resumed.",
            stacklevel=1,
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parent / _DATE_FILE).write_text(date)


def abandon_job(folder: Path) -> None:
    """Remove the job's folder, and leave only what other jobs may still resume."""
    remove(folder)
    if not any(folder.parent.glob("*/")):
        remove(folder.parent)
