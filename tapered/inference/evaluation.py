"""`tapered eval`."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..aliases import Name
from ..checkpoint.loading import chosen_depth
from ..checkpoint.source import Source
from ..data import DataLike, tokenize, window_length
from ..devices import pick_device, pick_dtype
from ..errors import TaperedError, check_count
from ..progress import progress
from .cost import depth_costs
from .losses import aulb, exit_losses, perplexity

_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class DepthScore:
    depth: int
    loss: float
    perplexity: float
    parameters: int
    flops_per_token: int


@dataclass(frozen=True)
class Evaluation:
    depth: int  # the chosen or default one, which `loss` and `perplexity` describe
    loss: float
    perplexity: float
    tokens: int
    aulb: float | None  # only when every depth was scored
    depths: list[DepthScore]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{'depth':>5} {'loss':>8} {'perplexity':>12} {'parameters':>14} {'MFLOPs/token':>13}"]
        lines += [
            f"{s.depth:>5} {s.loss:>8.4f} {s.perplexity:>12.5g} {s.parameters:>14,} {s.flops_per_token / 1e6:>13.1f}"
            for s in self.depths
        ]
        lines.append(f"Perplexity at depth {self.depth}: {self.perplexity:.2f}, over {self.tokens:,} tokens")
        return "\n".join(lines + ([] if self.aulb is None else [f"AULB: {self.aulb:.4f} nats"]))


def evaluate(
    name: Name,
    data: DataLike,
    *,
    depth: int | str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Evaluation:
    """Score a stock or tapered checkpoint on `data`.

    Args:
        name: A Hub name or a folder.
        depth: An exit, or "all" for each of them from one pass. The default is the model's own depth.
        samples: Read this many evenly spaced windows of `seq_len` tokens, and not all of the text.
        device: The default is a GPU if there is one. `dtype` is that of the arithmetic, by default float32.
    """
    source = Source(name, pick_dtype(dtype, torch.float32))
    config, place = source.config, pick_device(device)
    chosen = chosen_depth(config, None if depth == "all" else depth)
    depths = range(1, config.num_hidden_layers + 1) if depth == "all" else [chosen]
    length = window_length(seq_len, config)
    samples = None if samples is None else check_count("samples", samples)
    tokens = tokenize(data, source.tokenizer, config.vocab_size)
    length = min(length, len(tokens))
    starts, size = tokens.spread(samples, length), max(1, _BATCH_TOKENS // length)
    groups = [starts[first : first + size] for first in range(0, len(starts), size)]
    if samples is None and len(tokens) % length > 1:
        groups.append(starts[-1:] + length)  # the shorter window at the end

    model = source.model.to(place)
    if depth != "all":
        model.warn_if_untrained(chosen)
    batches = (tokens.windows(group, length) for group in progress("Scoring", groups, unit="batch"))
    losses = exit_losses(model, batches, depths)
    if not all(map(math.isfinite, losses.values())):
        raise TaperedError("The loss is not finite. Try --dtype float32, and check the weights for NaN.")
    costs = depth_costs(model)
    return Evaluation(
        depth=chosen,
        loss=losses[chosen],
        perplexity=perplexity(losses[chosen]),
        tokens=int(sum(min(length, len(tokens) - start) - 1 for group in groups for start in group)),
        aulb=aulb(list(losses.values())) if depth == "all" else None,
        depths=[DepthScore(k, loss, perplexity(loss), **asdict(costs[k - 1])) for k, loss in losses.items()],
    )
