"""Trying things on a tiny copy of a model, and saying why one failed."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...errors import TaperedError, first_line
from ...global_effects import quiet

_TOLERANCE = 2e-4  # of the logits' size


class Unfit(TaperedError):
    """Why a model cannot be tapered, and for its author, what it must do differently."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class Unsupported(TaperedError):
    """The whole message for a model type that failed a trial."""

    def __init__(self, model_type: str, reason: str) -> None:
        fix = "`tapered families` lists the supported ones."
        super().__init__(f"The model type {model_type!r} is not supported: {reason}. {fix}")
        self.reason = reason


class _Differs(Exception):
    """Two results that should be equal are not."""


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Seeded and silent, whatever the caller is in the middle of."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        quiet(),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def checking(claim: str, advice: str = "") -> Iterator[None]:
    """Any failure within this means that `claim` is false of the model."""
    try:
        yield
    except TaperedError:
        raise
    except _Differs as error:
        raise Unfit(f"it fails the check that {claim}", advice) from error
    except Exception as error:  # a stock model can raise anything
        cause = textwrap.shorten(first_line(error).rstrip("."), 120)
        raise Unfit(f"it fails the check that {claim} ({type(error).__name__}: {cause})", advice) from error


@contextlib.contextmanager
def trial(model_type: str) -> Iterator[None]:
    """For one of transformers' model types. Within this, an error need give only the reason."""
    try:
        with seeded(), checking("a tiny copy of it runs"):
            yield
    except Unsupported:  # of its text decoder
        raise
    except TaperedError as error:
        raise Unsupported(model_type, str(error)) from error


def expect_equal(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """Fail the check at hand unless these are equal but for rounding."""
    if ours.shape != theirs.shape:
        raise _Differs
    is_close = (ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max()  # false for NaN too
    if not is_close:
        raise _Differs


def logits(model: nn.Module, ids: torch.Tensor, **options: Any) -> torch.Tensor:
    """From one pass with no cache."""
    return model(input_ids=ids, use_cache=False, **options).logits
