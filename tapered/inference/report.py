"""What `tapered eval` found."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from .comparison import Comparison
from .intervals import Estimate, Share
from .metrics import Metric


@dataclass(frozen=True)
class DepthScore:
    depth: int
    loss: float
    perplexity: float
    parameters: int
    flops_per_token: int


@dataclass(frozen=True)
class Evaluation:
    """`loss` is in nats at `depth`, and `depths` has each scored exit's. A GGUF file and unlabelled rows have none.

    `aulb` needs every depth. `exact_match` is a share from 0 to 1, and needs `answers_only`. `score` is the mean of
    `metric` on the labelled rows, or if there are none, the `agreement` with the other model. `kept` is the share of
    that model's score. `intervals` has the 95% interval of each of those three.
    """

    depth: int | None  # the chosen or default one, which `loss` and `perplexity` describe
    loss: float | None
    perplexity: float | None
    tokens: int | None
    aulb: float | None  # only when every depth was scored
    depths: list[DepthScore]
    bits_per_byte: float | None = None  # of the scored text in UTF-8, which compares across tokenizers
    exact_match: float | None = None  # these four only for answers: a share from 0 to 1,
    exact_match_error: float | None = None  # its standard error,
    rows: int | None = None  # the whole rows that it is a share of,
    cut_rows: int | None = None  # and those that were cut short, which count only in the loss
    metric: str | None = None
    score: float | None = None
    labelled_rows: int | None = None
    other_score: float | None = None
    kept: float | None = None
    agreement: float | None = None
    changed_rows: int | None = None
    intervals: dict[str, tuple[float, float]] | None = None

    def with_answers(self, comparison: Comparison, metric: Metric) -> "Evaluation":
        """With the figures of answers that were really written."""
        shares: dict[str, Share | None] = {
            "score": comparison.score or comparison.agreement,
            "other_score": comparison.other_score,
            "kept": comparison.kept,
            "agreement": comparison.agreement,
        }
        estimates = {name: share.estimate() for name, share in shares.items() if share is not None}
        figures: dict[str, Any] = {name: estimate.value for name, estimate in estimates.items()}
        return replace(
            self,
            **figures,
            metric=metric.name,
            rows=len(comparison.rows),
            cut_rows=(self.cut_rows or 0) + comparison.left_out,
            labelled_rows=0 if comparison.score is None else len(comparison.score.scores),
            changed_rows=None if comparison.agreement is None else len(comparison.changed),
            intervals={name: (estimate.low, estimate.high) for name, estimate in estimates.items()},
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = self._loss_lines() if self.depths else []
        if self.intervals is not None:
            lines += self._answer_lines(self.intervals)
        elif self.exact_match is not None:
            cut = f", leaving out {self.cut_rows:,} that were cut short" if self.cut_rows else ""
            error = f"standard error {self.exact_match_error:.1%}"
            lines.append(f"Exact match: {self.exact_match:.1%} of {self.rows:,} rows ({error}){cut}")
        if self.aulb is not None:
            lines.append(f"AULB: {self.aulb:.4f} nats")
        return "\n".join(lines)

    def _loss_lines(self) -> list[str]:
        lines = [f"{'depth':>5} {'loss':>8} {'perplexity':>12} {'parameters':>14} {'MFLOPs/token':>13}"]
        lines += [
            f"{s.depth:>5} {s.loss:>8.4f} {s.perplexity:>12.5g} {s.parameters:>14,} {s.flops_per_token / 1e6:>13.1f}"
            for s in self.depths
        ]
        lines.append(f"Perplexity at depth {self.depth}: {self.perplexity:.2f}, over {self.tokens:,} tokens")
        if self.bits_per_byte is not None:
            lines.append(f"Bits per byte: {self.bits_per_byte:.4f}")
        return lines

    def _answer_lines(self, intervals: dict[str, tuple[float, float]]) -> list[str]:
        shown = {name: Estimate(getattr(self, name), *interval) for name, interval in intervals.items()}
        left_out = f", leaving out {self.cut_rows:,} that were too long" if self.cut_rows else ""
        lines = [f"Answered:    {self.rows:,} rows{left_out}"]
        if self.labelled_rows:
            lines.append(f"Score:       {shown['score']}, by {self.metric}, on {self.labelled_rows:,} labelled rows")
        if "other_score" in shown:
            lines.append(f"Other model: {shown['other_score']}")
        if "kept" in shown:
            lines.append(f"Kept:        {shown['kept']} of the other model's score")
        if "agreement" in shown:
            lines.append(
                f"Agreement:   {shown['agreement']}, by {self.metric}. Rows that differ: {self.changed_rows:,}"
            )
        return lines
