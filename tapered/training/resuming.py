"""A run's folder: the checkpoints from which a killed run goes on, and the result that joins them."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..aliases import Name
from ..checkpoint.output import check_output, remove, staged, work_folder
from ..errors import TaperedError

# On several CPU processes, transformers 5.17 loads the optimiser to "cpu:0", a name that torch.load does not know.
torch.serialization.register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)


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
        if resume and overwrite:
            raise TaperedError("--resume keeps the earlier run, and --overwrite discards it. Give one of them.")
        is_run = Path(out, ".job.json").is_file()
        if is_run and not (resume or overwrite):
            raise TaperedError(
                f"The output {out} already holds a run. Pass --resume or --overwrite, or choose another."
            )
        self.path = check_output(out, inputs, overwrite or is_run)
        self.staging, self._job_file = work_folder(self.path), self.path / ".job.json"
        self.checkpoint = last_whole_checkpoint(self.path) if resume else None
        self._earlier = json.loads(self._job_file.read_text()) if is_run and resume else None
        self._overwrite = self._earlier["overwrite"] if self._earlier else overwrite

    def check_same_job(self, job: dict[str, Any]) -> None:
        if changed := [name for name, value in job.items() if (self._earlier or job).get(name) != value]:
            raise TaperedError(
                f"The run in {self.path} differs in its {' and '.join(changed)}. "
                "Resume with the same command, or start again with --overwrite."
            )

    def begin(self, job: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self.checkpoint is None:
            for stale in self.path.glob("checkpoint-*"):
                remove(stale)
            self._job_file.write_text(json.dumps(job | {"overwrite": self._overwrite}))

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """The usual output, but Trainer's files stay, and so does all else unless the run began with --overwrite."""
        with staged(self.path, True, ("checkpoint-*", "runs") if self._overwrite else ("*",)) as result:
            yield result
        self._job_file.write_text(json.dumps(json.loads(self._job_file.read_text()) | {"overwrite": False}))
