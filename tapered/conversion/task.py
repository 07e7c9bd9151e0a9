"""The rows of a conversion for one task: those to learn from, and those held out to judge the result."""

import hashlib
import warnings

import numpy as np
import torch

from ..aliases import Config, Model, Tokenizer
from ..data import Examples, read_task_rows
from ..data.examples import IGNORED
from ..devices import Compute
from ..errors import TaperedError
from ..inference.exact_match import AnswerScores, require_whole_row, score_answers
from ..inference.streaming import streamed
from .options import Options

_ONE_HELD_OUT_IN, _MOST_HELD_OUT = 8, 256
_CALIBRATION_TOKENS, _TOKENS_PER_NEURON = 8192, 4
_LENS_TOKENS = 65536  # with prompts and padding, which the fit leaves out


class Task:
    """Making one reads the rows. No held-out row shares its prompt with a row to learn from."""

    def __init__(self, options: Options, config: Config, tokenizer: Tokenizer, compute: Compute) -> None:
        assert options.data is not None  # Options has checked
        self.options, self.tokenizer, self.compute = options, tokenizer, compute
        if (config.exit_depth or config.num_hidden_layers) < config.num_hidden_layers:
            raise TaperedError(
                f"This model exits at depth {config.exit_depth}, and --answers-only works at full depth. "
                "Cut it there first with `tapered export`, or remove exit_depth from its config."
            )
        rows = read_task_rows(options.data, tokenizer, config, options.seq_len)
        keys = rows.prompt_keys()
        if options.eval_data is None:
            held = _held_out(keys)
            self.held_out = rows.select(held)
        else:
            self.held_out = read_task_rows(options.eval_data, tokenizer, config, options.seq_len)
        self.readings = {"data": rows.reading, "eval_data": self.held_out.reading}
        require_whole_row(self.held_out)
        self.training = rows.select(np.flatnonzero(~np.isin(keys, self.held_out.prompt_keys())))
        if not len(self.training):
            raise TaperedError("Every prompt of --data is in --eval-data too. Give --eval-data that is held out.")
        if options.eval_data is not None and (shared := len(rows) - len(self.training)):
            warnings.warn(f"{shared:,} rows of --data are left out, as --eval-data has their prompts.", stacklevel=1)
        tokens = max(_CALIBRATION_TOKENS, _TOKENS_PER_NEURON * max(config.widths))
        self.samples = min(len(self.training), options.samples or int(tokens / self.training.lengths.mean()) + 1)
        self.calibration_tokens = int(self.samples * self.training.lengths.mean())

    def fingerprint(self) -> bytes:
        return hashlib.sha256(self.training.fingerprint().encode() + self.training.starts.tobytes()).digest()

    def calibration_rows(self, draw: int) -> Examples:
        """Other rows for each `draw`, so that successive cuts do not all fit the same few."""
        random = np.random.default_rng([self.options.seed, draw])
        return self.training.select(random.choice(len(self.training), self.samples, replace=False))

    def answer_windows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows padded to one length, and a mask of the positions that predict an answer's token."""
        longest = np.quantile(
            self.training.lengths, 0.95, method="higher"
        )  # or a few rows would make most of it padding
        rows = self.training.select(np.flatnonzero(self.training.lengths <= longest))
        rows = rows.spread(self.options.samples or _LENS_TOKENS // int(longest) + 1)
        batch = rows.batch(np.arange(len(rows)))
        torch.manual_seed(self.options.seed)
        return batch["input_ids"][:, :-1], batch["labels"][:, 1:] != IGNORED

    def score(self, model: Model, depths: list[int] | None = None) -> AnswerScores:
        """On the held-out rows, with exact match at full depth."""
        full, device = model.config.num_hidden_layers, self.compute.device
        with streamed(model, device):
            return score_answers(model, self.held_out, self.tokenizer, full, sorted({full, *(depths or ())}), device)

    def losses(self, model: Model, depths: list[int]) -> dict[int, float]:
        return {depth: loss for depth, loss in self.score(model, depths).losses.items() if depth in depths}


def _held_out(keys: np.ndarray) -> np.ndarray:
    """The first row of some prompts. They are picked by their hash, so neither the seed nor the order matters."""
    distinct, firsts = np.unique(keys, return_index=True)
    if len(distinct) < _ONE_HELD_OUT_IN:
        raise TaperedError(
            f"The data has {len(distinct)} different prompts, which is too few rows to hold any out. "
            f"Give at least {_ONE_HELD_OUT_IN}, or rows to judge by with --eval-data."
        )
    return firsts[: min(_MOST_HELD_OUT, len(distinct) // _ONE_HELD_OUT_IN)]
