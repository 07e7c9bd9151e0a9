"""`tapered eval`."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from ..aliases import Model, Name, Tokenizer
from ..checkpoint.loading import chosen_depth
from ..data import DataLike, Tokens, read_task_rows, tokenize, window_length
from ..data.examples import IGNORED
from ..data.template_options import with_job_date, with_options
from ..errors import TaperedError, check_count
from ..families.configs import is_tapered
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
        if self.aulb is not None:
            lines.append(f"AULB: {self.aulb:.4f} nats")
        return "\n".join(lines)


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
    template_options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score a stock or tapered checkpoint on `data`.

    Args:
        name: A Hub name, a folder, or a model in memory. It may be quantised. A name takes `revision` and `subfolder`.
        trust_remote_code: Run the code that the checkpoint carries, which only a registered family needs.
        tokenizer: Needed only for a model that has none at its `name_or_path`.
        template_options: What the chat template reads besides the chat, such as `{"enable_thinking": False}`.
        answers_only: Keep rows apart, score only their completions or assistant turns, and measure exact match.
        depth: An exit, or "all" for each of them from one pass. The default is the model's `exit_depth`.
        samples: Read this many evenly spaced windows of `seq_len` tokens, or rows, and not all.
        device: The default is a GPU if there is one. `dtype` is that of the arithmetic, by default float32.
    """
    loading = {"device": device, "dtype": dtype, "revision": revision, "subfolder": subfolder}
    subject = Scored(name, tokenizer, loading, trust_remote_code)
    tokenizer = with_job_date(with_options(subject.tokenizer, template_options))
    job = _Job(subject, tokenizer, depth, None if samples is None else check_count("samples", samples), seq_len)
    return job.on_answers(data) if answers_only else job.on_text(data)


class _Job:
    """Each way of scoring reads its data before the model loads, since the data's faults show sooner."""

    def __init__(
        self,
        subject: Scored,
        tokenizer: Tokenizer,
        depth: int | str | None,
        samples: int | None,
        seq_len: int | None,
    ) -> None:
        self.subject = subject
        self.config = subject.config
        self.tokenizer = tokenizer
        self.samples = samples
        self.seq_len = seq_len
        self.has_every_depth = depth == "all"
        self.depth = chosen_depth(self.config, None if self.has_every_depth else depth)
        every_depth = range(1, self.config.num_hidden_layers + 1)
        self.depths: Sequence[int] = every_depth if self.has_every_depth else [self.depth]

    @contextmanager
    def _model(self) -> Iterator[Model]:
        with self.subject.model(needs_exits=self.depths[0] < self.config.num_hidden_layers) as model:
            if not self.has_every_depth and is_tapered(model.config):
                model.warn_if_untrained(self.depth)
            yield model

    def on_text(self, data: DataLike) -> Evaluation:
        length = window_length(self.seq_len, self.config)
        tokens = tokenize(data, self.tokenizer, self.config.vocab_size)
        length = min(length, len(tokens))
        groups = _window_starts(tokens, length, self.samples)
        with self._model() as model:
            batches = (tokens.windows(group, length) for group in progress("Scoring", groups, unit="batch"))
            losses = exit_losses(model, batches, self.depths)
        return self._result(losses, (tokens.window(start, length)[1:] for start in np.concatenate(groups)))

    def on_answers(self, data: DataLike) -> Evaluation:
        all_rows = read_task_rows(data, self.tokenizer, self.config, self.seq_len)
        rows = all_rows.spread(self.samples)
        with self._model() as model:
            scores = score_answers(model, rows, self.tokenizer, self.depth, self.depths, model.device)
            unknown_ends = rows.unknown_ends(model.generation_config)
        if unknown_ends:
            warnings.warn(
                f"These answers end with token {unknown_ends[0]}, which exact match takes as the end, and a server may "
                "not stop at. Add it to eos_token_id in generation_config.json.",
                stacklevel=3,
            )
        labels = (rows[index]["labels"] for index in range(len(rows)))
        return replace(
            self._result(scores.losses, (each[each != IGNORED] for each in labels)),
            exact_match=scores.exact_match,
            exact_match_error=scores.standard_error,
            rows=len(scores.matches),
            cut_rows=len(rows) - len(scores.matches) + all_rows.left_out,
        )

    def _result(self, losses: dict[int, float], scored: Iterable[torch.Tensor]) -> Evaluation:
        if not all(math.isfinite(loss) for loss in losses.values()):
            raise TaperedError("The loss is not finite. Try --dtype float32, and check the weights for NaN.")
        costs = depth_costs(empty_model(self.config))
        by_depth = [DepthScore(k, loss, perplexity(loss), **asdict(costs[k - 1])) for k, loss in losses.items()]
        token_count, byte_count = _tokens_and_bytes(scored, self.tokenizer)
        loss = losses[self.depth]
        return Evaluation(
            depth=self.depth,
            loss=loss,
            perplexity=perplexity(loss),
            tokens=token_count,
            aulb=aulb(list(losses.values())) if self.has_every_depth else None,
            depths=by_depth,
            bits_per_byte=loss * token_count / math.log(2) / byte_count if byte_count else None,
        )


def _window_starts(tokens: Tokens, length: int, samples: int | None) -> list[np.ndarray]:
    starts = tokens.spread(samples, length)
    size = max(1, _BATCH_TOKENS // length)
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
