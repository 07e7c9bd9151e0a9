"""The folder of a run. The first process decides and writes, and all of them train."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from ..checkpoint.contents import WEIGHTS, file_names, matching
from ..checkpoint.output import remove
from ..conversion.cut import Cut
from ..conversion.healing.training import Healing, trained_folder
from ..conversion.processes import first_process_first, is_first_process, wait_for_all
from ..surgery.rebuilding import unshare_weights
from .course import Course
from .job import Job
from .journal import Journal, Leg
from .limits import Limits

_JOURNAL = "journal.json"


class Workshop:
    def __init__(self, job: Job, folder: Path, started: float) -> None:
        self.job = job
        self.folder = folder
        self.journal = Journal.read(folder / _JOURNAL)
        self.limits = Limits(job.options, self.journal, started)

    def lead(self, decide: Callable[[], None]) -> None:
        """Every process calls this. The first one runs `decide`, and then all have the journal as it left it."""
        with first_process_first():
            if is_first_process():
                decide()
                self.save()
            else:
                vars(self.journal).update(vars(Journal.read(self.folder / _JOURNAL)))
        wait_for_all()

    def save(self) -> None:
        self.journal.seconds = self.limits.seconds_spent
        self.journal.write(self.folder / _JOURNAL)

    def place(self, cut: Cut, name: str) -> None:
        """Save a leg's starting model, in place of any that a killed run had saved and not yet noted."""
        remove(self.folder / name)
        cut.save(self.folder / name)

    def is_trained(self, name: str) -> bool:
        return trained_folder(self.folder / name).exists()

    def train(self, leg: Leg, name: str, course: Course, healing: Healing, seconds: float) -> None:
        """Take the steps that are left of a leg, whose starting model is in the folder of this name."""
        place = self.folder / name
        if self.is_trained(name):
            return
        started = time.monotonic()
        cut = Cut.saved_in(place, healed=False, like=course.start)
        student = unshare_weights(cut.model.float())
        numbers = range(leg.first_step, leg.first_step + leg.steps)
        taken = healing.train(student, cut.sources, numbers, True, place, cut.projection, seconds)
        if taken:
            leg.steps = taken.stop - leg.first_step
            leg.step_seconds = (time.monotonic() - started) / len(taken)

    def trained(self, name: str, course: Course) -> Cut:
        return Cut.saved_in(self.folder / name, healed=True, like=course.start)

    def keep_only(self, pattern: str, names: set[str]) -> None:
        """Remove the other legs' folders, and what only resuming these would need."""
        for place in self.folder.glob(pattern):
            starting_weights = (place / name for name in matching(WEIGHTS, file_names(place)))
            for unwanted in [*place.glob("checkpoint-*"), *starting_weights] if place.name in names else [place]:
                remove(unwanted)

    def say(self, news: str) -> None:
        print(f"{news} ({self.limits})", file=sys.stderr)
