"""A run's folder: the checkpoints from which a killed run goes on, and the result that joins them."""

import contextlib
import json
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..aliases import Name
from ..checkpoint.output import JOB, KEEP, check_output, remove, staged, work_folder
from ..checkpoint.repository import read_json
from ..errors import TaperedError


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The newest of Trainer's checkpoints that was saved to the end. Trainer writes its state file last."""
    steps = {}
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            steps[json.loads(state.read_text())["global_step"]] = state.parent
        except json.JSONDecodeError:
            continue
    return steps[max(steps)] if steps else None


class RunFolder:
    """Making one checks that the run may write there, and changes nothing."""

    def __init__(self, out: Name, inputs: Iterable[Name], resume: bool, overwrite: bool) -> None:
        is_run = Path(out, JOB).is_file()
        if is_run and not (resume or overwrite):
            raise TaperedError(
                f"The output {out} already holds a run. Pass --resume or --overwrite, or choose another."
            )
        self._may_replace = overwrite or is_run
        self._resume = resume
        self.path = check_output(out, inputs, self._may_replace)
        self.staging = work_folder(self.path)
        self._job_file = self.path / JOB
        self.trained = self.staging / KEEP / "trained"  # the weights after the last step, until the result is in place
        self.checkpoint = last_whole_checkpoint(self.path) if resume and is_run else None
        self._earlier = read_json(self._job_file) if is_run and resume else None
        self.is_trained = self._earlier is not None and self.trained.exists()

    @property
    def earlier_date(self) -> str | None:
        """The day on which a resumed run began. A chat template may print it, and the rows must stay the same."""
        return None if self._earlier is None else self._earlier.get("date")

    def check_same_job(self, job: dict[str, Any]) -> list[str]:
        """Refuses a job that the checkpoint does not belong to. Returns what else has changed, having said so."""
        job = json.loads(json.dumps(job))
        earlier = self._earlier or {}
        changed = [name for name in job if name != "options" and earlier.get(name, job[name]) != job[name]]
        if changed:
            raise TaperedError(
                f"The run in {self.path} differs in its {' and '.join(changed)}. "
                "Resume with the same command, or start again with --overwrite."
            )
        now = job.get("options", {})
        before = earlier.get("options", now)
        changed = sorted(name for name in now.keys() & before.keys() if now[name] != before[name])
        self.is_trained &= not changed
        if self._resume and self.checkpoint is None and not self.is_trained:
            warnings.warn(
                f"{self.path} has no checkpoint to resume, so the run starts from the beginning.", stacklevel=1
            )
            return []
        notes = [f"The run began with {name} {before[name]}, and was resumed with {now[name]}." for name in changed]
        for note in notes:
            warnings.warn(note, stacklevel=1)
        return notes

    def begin(self, job: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self.is_trained:
            return
        remove(self.trained)
        if self.checkpoint is None:
            self.keep_last(0)
            (self.staging / JOB).write_text(json.dumps(job))
            shutil.move(self.staging / JOB, self._job_file)

    def keep_last(self, count: int, best: str | None = None) -> None:
        """Remove older checkpoints. Trainer would take a user's `checkpoint-best` for one too."""
        numbered = (
            folder for folder in self.path.glob("checkpoint-*/") if re.fullmatch(r"checkpoint-\d+", folder.name)
        )
        for folder in sorted(numbered, key=lambda folder: -int(folder.name.partition("-")[2]))[count:]:
            if str(folder) != best:
                remove(folder)

    @contextlib.contextmanager
    def staged(self, job: dict[str, Any]) -> Iterator[Path]:
        """The usual output, in a folder that Trainer's checkpoints fill meanwhile."""
        with staged(self.path, True, self._resume, job) as result:
            if not self._may_replace:  # a second look, now that no other run can begin
                check_output(self.path, [], overwrite=False)
            yield result
            shutil.copyfile(self._job_file, result / JOB)
