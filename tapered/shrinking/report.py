"""What `tapered shrink` found, and how sure that is."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ..conversion.sizing.planning import Plan
from ..inference.comparison import Comparison
from ..inference.intervals import Estimate, Share
from .journal import Leg
from .options import Options
from .search import Ending
from .verdict import Speed

_MANY_ROWS = 20_000


@dataclass
class ShrinkReport:
    """`kept` is the figure that `keep` asks for, on the verdict's rows, and `is_met` says whether it is enough.

    `comparison` has both models' answers to those rows. `rounds` has each stretch of healing, with its score on the
    search's rows. `untuned_score` is the source's own, if it had to be tuned first.
    """

    plan: Plan
    comparison: Comparison = field(repr=False)
    options: Options = field(repr=False)
    metric: str
    metric_title: str
    rounds: list[Leg]
    chosen_round: int
    ending: str
    training_rows: int
    search_rows: int
    goes_by_labels: bool
    source_speed: Speed
    speed: Speed
    untuned_score: float | None = None
    source_knows_rows: bool = False  # its history says that it was tuned on the file that they were held out of
    seconds: float = 0.0
    page: str | None = None
    work: str | None = None  # the folder from which the same command goes on, after a miss for lack of time or tokens
    judging: str = ""  # the command that compares it with its source on other rows
    commands: list[str] = field(default_factory=list)

    @property
    def size(self) -> float:
        """The result's share of the source's parameters."""
        return self.plan.parameters_after / self.plan.parameters_before

    @property
    def has_labels(self) -> bool:
        return self.goes_by_labels and self.comparison.kept is not None

    @cached_property
    def _share(self) -> Share:
        share = self.comparison.kept if self.has_labels else self.comparison.agreement
        assert share is not None  # both models answered
        return share

    @property
    def kept(self) -> Estimate:
        """The share of the source's score, or with no labels the agreement with it."""
        return self._share.estimate()

    @property
    def is_met(self) -> bool:
        return self.kept.value >= self.options.keep

    @property
    def is_sure(self) -> bool:
        """Whether the whole interval is on one side of `keep`."""
        return self.kept.decides(self.options.keep)

    @property
    def rows_needed(self) -> int | None:
        """The rows that the verdict would need to be sure. `None` if it is, or if the figure is too close for any."""
        return None if self.is_sure else self._share.rows_to_decide(self.options.keep)

    def figures(self) -> dict[str, Any]:
        """For the history, which is published. It has nothing of the rows but their number."""
        scores = {
            "score": self.comparison.score or self.comparison.agreement,
            "source_score": self.comparison.other_score,
            "agreement": self.comparison.agreement,
        }
        return {
            "parameters_before": self.plan.parameters_before,
            "size": self.size,
            "metric": self.metric,
            "keep": self.options.keep,
            "kept": self.kept.value,
            "interval": [self.kept.low, self.kept.high],
            "is_met": self.is_met,
            "is_sure": self.is_sure,
            **{name: None if share is None else share.estimate().value for name, share in scores.items()},
            "rows": len(self.comparison.rows),
            "changed_rows": len(self.comparison.changed),
            "was_tuned": self.untuned_score is not None,
        }

    def to_dict(self) -> dict[str, Any]:
        """The report as data, as `--json` prints it."""
        return self.figures() | {
            "parameters_after": self.plan.parameters_after,
            "rows_needed": self.rows_needed,
            "untuned_score": self.untuned_score,
            "training_rows": self.training_rows,
            "search_rows": self.search_rows,
            "rounds": [
                {name: getattr(leg, name) for name in ("size", "tokens", "score", "loss")} for leg in self.rounds
            ],
            "chosen_round": self.chosen_round,
            "speed": {"source": asdict(self.source_speed), "result": asdict(self.speed)},
            "plan": self.plan.to_dict(),
            "seconds": self.seconds,
            "notes": self.notes() + self.advice(),
            "report": self.page,
            "commands": self.commands,
        }

    def __str__(self) -> str:
        lines = [self.table(), f"Speed:      {self.speed_text()}", f"Time:       {self.seconds / 60:.1f} min"]
        lines += [f"Report:     {self.page}", *self.notes(), *self.advice()]
        return "\n".join([*lines, "To export and serve it:", *self.commands])

    def speed_text(self) -> str:
        before = 1000 * self.source_speed.seconds
        after = 1000 * self.speed.seconds
        return f"{before:,.0f} -> {after:,.0f} ms for a request in transformers, {before / after:.1f} times as fast"

    def table(self) -> str:
        """The size and the figures."""
        comparison = self.comparison
        assert comparison.agreement is not None
        lines = [
            f"Size:       {self.size:.3f}, {self.plan.parameters_before:,} -> {self.plan.parameters_after:,} parameters"
        ]
        if comparison.score is not None and comparison.other_score is not None:
            before, after = comparison.other_score.estimate().value, comparison.score.estimate().value
            some = "" if self.goes_by_labels else f", on the {len(comparison.score.scores):,} labelled rows"
            lines.append(f"Score:      {before:.3f} -> {after:.3f}, by {self.metric_title}{some}")
        if self.has_labels:
            lines.append(f"Kept:       {self.kept}")
        lines.append(f"Agreement:  {comparison.agreement.estimate()}, by {self.metric_title}")
        rows = f"{len(comparison.rows):,} that this run neither trained on nor searched by"
        lines.append(f"Rows:       {rows}. The answers changed on {len(comparison.changed):,}")
        return "\n".join(lines)

    def verdict(self) -> str:
        """One sentence on the target."""
        outcome = f"{'meets' if self.is_met else 'misses'} the target of {self.options.keep:g}"
        if self.is_sure:
            return f"It {outcome}, and its whole interval does."
        rows = len(self.comparison.rows)
        needed = self.rows_needed
        if needed is None:
            more = "It is too close for any number to tell."
        else:
            more = f"That takes at least {needed:,} rows that it has not seen."
        return f"It {outcome} on these rows, but {rows:,} are too few to be sure. {more}"

    def notes(self) -> list[str]:
        """What anyone who uses the result should know."""
        lines = [self.verdict()]
        if self.untuned_score is not None:
            lines.append(
                f"The source scored {self.untuned_score:.3f} as it came, so it was tuned first. "
                "The figures compare with the tuned model."
            )
        if self.source_knows_rows:
            lines.append("The source was tuned on a file of this name, so these rows may favour it.")
        needs = ", and needs its own tokenizer" if self.plan.trims_vocabulary else ""
        return [*lines, f"The result is for this task only{needs}."]

    def advice(self) -> list[str]:
        """For whoever ran the command."""
        lines = []
        if not self.is_met:
            lines.append("The model is saved all the same. Any of these would help it to keep more:")
            lines += [f"- {remedy}" for remedy in self._remedies()]
            if self.work is not None:
                lines.append(
                    f"The work is kept in {self.work}. To go on from it, run the same command with --overwrite and "
                    f"more {self._limits()}. Otherwise delete that folder."
                )
        elif self.ending == Ending.LIMIT and self.options.size is None:
            lines.append(f"The search ended at its limit. With more {self._limits()}, it might find a smaller model.")
        if not self.is_sure:
            lines.append(f"To judge it on more rows: {self.judging}")
        if self.source_knows_rows:
            lines.append("--eval-data, with rows that the source has not seen, gives a fair comparison.")
        return lines

    def _limits(self) -> str:
        given = {"--minutes": self.options.minutes, "--heal-tokens": self.options.heal_tokens}
        return " or ".join(flag for flag, value in given.items() if value is not None)

    def _remedies(self) -> list[str]:
        remedies = []
        if self.ending == Ending.LIMIT:
            remedies.append(f"Give more {self._limits()}.")
        if self.training_rows < _MANY_ROWS:
            remedies.append(f"Give more than these {self.training_rows:,} rows to train on, labelled or not.")
        remedies.append(self._larger_size())
        if self.metric == "exact":
            remedies.append("If an answer can be right in other words, score it with another --metric.")
        return remedies

    def _larger_size(self) -> str:
        larger = [leg for leg in self.rounds if leg.rung > self.rounds[self.chosen_round].rung]
        enough = [leg.rung for leg in larger if (leg.score or 0.0) >= self.options.keep]
        if enough:
            return f"Ask for --size {min(enough):g}, which kept enough on the search rows."
        return f"Ask for a --size above {self.rounds[self.chosen_round].rung:g}."
