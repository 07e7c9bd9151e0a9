"""`tapered eval`."""

import contextlib
import math
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from ..aliases import Model, Name, Tokenizer
from ..checkpoint.loading import chosen_depth
from ..data import DataLike, Tokens, read_task_rows, tokenize, window_length
from ..data.examples import IGNORED
from ..errors import TaperedError, check_count
from ..progress import progress
from .cost import depth_costs, empty_model
from .exact_match import score_answers
from .losses import aulb, exit_losses, perplexity
from .scored import Scored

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
    """`loss` is in nats at `depth`, and `depths` has each scored exit's.

    `aulb` needs every depth. `exact_match` is a share from 0 to 1, and needs `answers_only`.
    """

    depth: int  # the chosen or default one, which `loss` and `perplexity` describe
    loss: float
    perplexity: float
    tokens: int
    aulb: float | None  # only when every depth was scored
    depths: list[DepthScore]
    bits_per_byte: float | None = None  # of the scored text in UTF-8, which compares across tokenizers
    exact_match: float | None = None  # these four only for answers: a share from 0 to 1,
    exact_match_error: float | None = None  # its standard error,
    rows: int | None = None  # the whole rows that it is a share of,
    cut_rows: int | None = None  # and those that were cut short, which count only in the loss

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{'depth':>5} {'loss':>8} {'perplexity':>12} {'parameters':>14} {'MFLOPs/token':>13}"]
        lines += [
            f"{s.depth:>5} {s.loss:>8.4f} {s.perplexity:>12.5g} {s.parameters:>14,} {s.flops_per_token / 1e6:>13.1f}"
            for s in self.depths
        ]
        lines.append(f"Perplexity at depth {self.depth}: {self.perplexity:.2f}, over {self.tokens:,} tokens")
        if self.bits_per_byte is not None:
            lines.append(f"Bits per byte: {self.bits_per_byte:.4f}")
        if self.exact_match is not None:
            cut = f", leaving out {self.cut_rows:,} that were cut short" if self.cut_rows else ""
            error = f"standard error {self.exact_match_error:.1%}"
            lines.append(f"Exact match: {self.exact_match:.1%} of {self.rows:,} rows ({error}){cut}")
        return "\n".join(lines + ([] if self.aulb is None else [f"AULB: {self.aulb:.4f} nats"]))


def evaluate(
    name: Name | PreTrainedModel,
    data: DataLike,
    *,
    answers_only: bool = False,
    depth: int | str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    tokenizer: Tokenizer | None = None,
) -> Evaluation:
    """Score a stock or tapered checkpoint on `data`.

    Args:
        name: A Hub name, a folder, or a model in memory. It may be quantised. A name takes `revision` and `subfolder`.
        trust_remote_code: Run the code that the checkpoint carries, which only a registered family needs.
        tokenizer: Needed only for a model that has none at its `name_or_path`.
        answers_only: Keep rows apart, score only their completions or assistant turns, and measure exact match.
        depth: An exit, or "all" for each of them from one pass. The default is the model's `exit_depth`.
        samples: Read this many evenly spaced windows of `seq_len` tokens, or rows, and not all.
        device: The default is a GPU if there is one. `dtype` is that of the arithmetic, by default float32.
    """
    loading = {"device": device, "dtype": dtype, "revision": revision, "subfolder": subfolder}
    subject = Scored(name, tokenizer, loading, trust_remote_code)
    config, tokenizer, stack = subject.config, subject.tokenizer, contextlib.ExitStack()
    chosen = chosen_depth(config, None if depth == "all" else depth)
    depths = range(1, config.num_hidden_layers + 1) if depth == "all" else [chosen]
    samples = None if samples is None else check_count("samples", samples)

    def load() -> Model:  # after the data, whose faults show sooner
        model = stack.enter_context(subject.model(needs_exits=depths[0] < config.num_hidden_layers))
        if depth != "all" and hasattr(model, "warn_if_untrained"):
            model.warn_if_untrained(chosen)
        return model

    answers: dict[str, Any] = {}
    with stack:
        if answers_only:
            read = read_task_rows(data, tokenizer, config, seq_len)
            rows = read.spread(samples)
            scores = score_answers(model := load(), rows, tokenizer, chosen, depths, model.device)
            if unknown := rows.unknown_ends(model.generation_config):
                warnings.warn(
                    f"These answers end with token {unknown[0]}, which exact match takes as the end, and generation "
                    "will not stop at. Add it to eos_token_id in generation_config.json.",
                    stacklevel=2,
                )
            losses, cut_rows = scores.losses, len(rows) - len(scores.matches) + read.left_out
            answers = {"exact_match": scores.exact_match, "exact_match_error": scores.standard_error}
            answers |= {"rows": len(scores.matches), "cut_rows": cut_rows}
            scored = (labels[labels != IGNORED] for labels in (rows[index]["labels"] for index in range(len(rows))))
        else:
            length = window_length(seq_len, config)
            tokens = tokenize(data, tokenizer, config.vocab_size)
            groups = _window_starts(tokens, length := min(length, len(tokens)), samples)
            model = load()
            batches = (tokens.windows(group, length) for group in progress("Scoring", groups, unit="batch"))
            losses = exit_losses(model, batches, depths)
            scored = (tokens.window(start, length)[1:] for group in groups for start in group)
    if not all(map(math.isfinite, losses.values())):
        raise TaperedError("The loss is not finite. Try --dtype float32, and check the weights for NaN.")
    costs, (count, size) = depth_costs(empty_model(config)), _tokens_and_bytes(scored, tokenizer)
    return Evaluation(
        depth=chosen,
        loss=losses[chosen],
        perplexity=perplexity(losses[chosen]),
        tokens=count,
        aulb=aulb(list(losses.values())) if depth == "all" else None,
        depths=[DepthScore(k, loss, perplexity(loss), **asdict(costs[k - 1])) for k, loss in losses.items()],
        bits_per_byte=losses[chosen] * count / math.log(2) / size if size else None,
        **answers,
    )


def _window_starts(tokens: Tokens, length: int, samples: int | None) -> list[np.ndarray]:
    starts, size = tokens.spread(samples, length), max(1, _BATCH_TOKENS // length)
    groups = [starts[first : first + size] for first in range(0, len(starts), size)]
    if samples is None and len(tokens) % length > 1:
        groups.append(starts[-1:] + length)  # the shorter window at the end
    return groups


def _tokens_and_bytes(pieces: Iterable[torch.Tensor], tokenizer: Tokenizer) -> tuple[int, int]:
    """An end token is scored, and stands for no bytes."""
    count = size = 0
    for ids in pieces:
        count += len(ids)
        size += len(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).encode())
    return count, size
