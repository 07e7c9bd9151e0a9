"""The matrix-based estimate of mutual information, with its uncertainty and its bias."""

from dataclasses import dataclass

import torch
from torch import nn

from ..errors import TaperedError, check_count

MAX_ROWS = 2000  # three eigendecompositions of n by n
MAX_PROFILE_ROWS = 500  # over a hundred of them for each depth
MIN_PROFILE_ROWS = 8
_RESAMPLES = 39  # with the real order that makes 40, so the top 2 of the shuffles mark the 5% level


def predictive_information(z: torch.Tensor, y: torch.Tensor) -> float:
    """I(Z; Y) in nats, from two `(n, features)` tensors whose rows belong together.

    It measures how well two Gaussian kernels align, which is not what a decoder could read. It is above zero even for
    independent data.
    """
    _check(z, y, low=2, high=MAX_ROWS)
    z_kernel = _kernel(z)
    y_kernel = _kernel(y)
    return _information(z_kernel, y_kernel).item()


@dataclass(frozen=True)
class Profile:
    """Each list has an entry for each depth from 1."""

    information: list[float]
    low: list[float]  # with `high`, a 90% interval over resampled examples
    high: list[float]
    shuffled: list[float]  # the mean with the targets shuffled, which is the estimate's bias
    ridge: int | None  # the peak's depth, or `None` if shuffled targets could have given as much
    ridge_interval: tuple[int, int] | None


def profile(states: torch.Tensor, targets: torch.Tensor, seed: int = 0) -> Profile:
    """I(states[k]; targets) for each depth of `states`, which is `(depths, n, features)`."""
    for state in states:
        _check(state, targets, MIN_PROFILE_ROWS, MAX_PROFILE_ROWS)
    generator = torch.Generator().manual_seed(seed)
    n = len(targets)
    orders = torch.stack([torch.randperm(n, generator=generator) for _ in range(_RESAMPLES)])
    # Halves and not bootstrap samples, whose repeated rows would look like information. A half drawn without
    # replacement varies about as much as the whole sample would.
    halves = orders[:, : n // 2]
    y = _kernel(targets)
    y_entropy = _entropy(y)
    rows = []
    for z in map(_kernel, states):
        shuffled = _entropy(z) + y_entropy - _entropy(z * _select(y, orders))
        rows.append((_information(z, y), _information(_select(z, halves), _select(y, halves)), shuffled))
    values, resampled, shuffled = (torch.stack(column) for column in zip(*rows, strict=True))

    quantiles = torch.tensor([0.05, 0.95], dtype=values.dtype)
    resampled = values[:, None] + resampled - resampled.mean(1, keepdim=True)
    low, high = resampled.quantile(quantiles, dim=1)
    # The peak is picked from all depths, so each shuffle may pick its own best depth too.
    every_order = torch.cat([values[:, None], shuffled], dim=1)
    scores = (every_order - every_order.mean(1, keepdim=True)) / (every_order.std(1, keepdim=True) + 1e-9)
    peak = int(values.argmax())
    is_ridge = bool(scores[peak, 0] > scores[:, 1:].amax(0).topk(2).values[1] + 1e-3)
    first, last = (resampled.argmax(0) + 1).to(values).quantile(quantiles, interpolation="nearest").int().tolist()
    return Profile(
        information=values.tolist(),
        low=low.tolist(),
        high=high.tolist(),
        shuffled=shuffled.mean(1).tolist(),
        ridge=peak + 1 if is_ridge else None,
        ridge_interval=(min(first, peak + 1), max(last, peak + 1)) if is_ridge else None,
    )


def _check(z: torch.Tensor, y: torch.Tensor, low: int, high: int) -> None:
    if z.ndim != 2 or y.ndim != 2 or len(z) != len(y):
        raise TaperedError(f"The shapes are {tuple(z.shape)} and {tuple(y.shape)}. Give two (n, features) with one n.")
    check_count("The number of rows, whose cube sets the cost,", len(z), low, high)
    if not (z.isfinite().all() and y.isfinite().all()):
        raise TaperedError("The states hold NaN or infinity. Run the model in float32.")


def _kernel(rows: torch.Tensor) -> torch.Tensor:
    unit = nn.functional.normalize(rows.detach().cpu().double(), dim=1, eps=1e-300)
    return torch.exp(-torch.cdist(unit, unit).square() / 2)


def _select(kernel: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    return kernel[samples[:, :, None], samples[:, None, :]]


def _entropy(kernels: torch.Tensor) -> torch.Tensor:
    # Every kernel here has ones on its diagonal, so its trace is its size.
    return torch.special.entr(torch.linalg.eigvalsh(kernels / kernels.shape[-1]).clamp(min=0)).sum(-1)


def _information(z: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _entropy(z) + _entropy(y) - _entropy(z * y)
