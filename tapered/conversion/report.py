"""What a conversion did, and what it cost."""

import math
from dataclasses import dataclass, field

from ..inference.losses import perplexity
from .sizing.planning import Plan

_NOTICEABLE_NATS = 0.001


@dataclass
class Report:
    """`losses` is in nats on held-out text, by stage: "source", "converted" and "healed"."""

    plan: Plan
    losses: dict[str, float] = field(default_factory=dict)
    held_out_tokens: int = 0
    own_text: bool = False
    healing_kept: bool | None = None
    lens_parameters: int = 0
    exit_losses: dict[int, float] = field(default_factory=dict)
    untrained_sampler: bool = False
    seconds: float = 0.0

    @property
    def final_loss(self) -> float:
        return self.losses["healed" if self.healing_kept else "converted"]

    def __str__(self) -> str:
        lines = [f"Widths:     {', '.join(map(str, self.plan.widths))}", self.plan.summary()]
        if self.losses:
            stages = " -> ".join(f"{perplexity(loss):.2f} {stage}" for stage, loss in self.losses.items())
            text = "text that the source wrote, which favours it" if self.own_text else "the data"
            lines += [f"Perplexity: {stages}", f"{'':12}on {self.held_out_tokens:,} held-out tokens of {text}"]
        if self.lens_parameters:
            share = self.lens_parameters / self.plan.parameters_after
            exits = ", ".join(f"{perplexity(loss):.1f} at depth {k}" for k, loss in self.exit_losses.items())
            lines.append(f"Exit lens:  {self.lens_parameters:,} parameters ({share:.1%}); perplexity {exits}")
        return "\n".join([*lines, f"Time:       {self.seconds:.0f} s", *self._verdict()])

    def _verdict(self) -> list[str]:
        lines = []
        if not self.plan.shrinks:
            lines.append("No layer shrank, so the conversion is lossless.")
        if self.healing_kept is False:
            lines.append("Healing did not help on the held-out text, so its weights were discarded.")
        if self.healing_kept and not self.own_text:
            lines.append(
                "Healing also adapted the model to this data. On other text, expect a wider gap to the source."
            )
        if self.losses and (added := self.final_loss - self.losses["source"]) > _NOTICEABLE_NATS:
            heal = "heal it with --heal-tokens 200000" if self.healing_kept is None else "heal it on more tokens"
            lines.append(
                f"The model got worse: perplexity rose by {math.expm1(min(added, 50)):.1%}. Next, {heal}, or "
                "fine-tune it with `tapered train`."
            )
        if max(self.plan.changes) > 0 and not self.healing_kept:
            lines.append("The added neurons do nothing until the model is trained.")
        if self.untrained_sampler:
            lines.append("The depth sampler changes nothing until the model is trained.")
        return lines
