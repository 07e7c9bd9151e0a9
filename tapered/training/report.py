"""What a training run did."""

from dataclasses import dataclass

from ..inference.losses import perplexity


@dataclass(frozen=True)
class TrainingReport:
    steps: int
    tokens: int
    seconds: float  # of this process, which for a resumed run is a part
    training_loss: float  # the last one logged
    is_telescopic: bool
    eval_loss: float | None

    def __str__(self) -> str:
        kind = ", the sum of the full depth's and a drawn exit's" if self.is_telescopic else ""
        lines = [
            f"Trained:       {self.steps:,} steps, {self.tokens:,} tokens, {self.seconds:.0f} s",
            f"Training loss: {self.training_loss:.4f} at the end{kind}",
        ]
        if self.eval_loss is None:
            return "\n".join([*lines, "No held-out text was scored. Compare before and after with `tapered eval`."])
        return "\n".join([*lines, f"Held-out loss: {self.eval_loss:.4f}, perplexity {perplexity(self.eval_loss):.2f}"])
