"""Second-order selection of units, and least-squares refit, in the manner of Optimal Brain Surgeon."""

import torch

from ...devices import off_mps
from ...errors import TaperedError
from ...surgery.units import Units

_FLOOR = 0.01  # times the median neuron's energy: a neuron silent on this text may still matter on another
_PRIOR_TOKENS_PER_NEURON = 0.5
_ROUNDS = 24  # the candidates are re-ranked this many times on the way to removing half the neurons


@off_mps
def damp(gram: torch.Tensor, tokens: int) -> torch.Tensor:
    """Add to the diagonal in place, and return the inverse.

    The fewer tokens there are for each neuron, the less the fit trusts their correlations.
    """
    if not gram.isfinite().all():
        raise TaperedError("A block's activations overflow or are NaN. Check the source's weights.")
    energy = gram.diagonal().clone()
    step = energy * (_PRIOR_TOKENS_PER_NEURON * len(gram) / tokens + 1e-3) + _FLOOR * energy.median()
    step += 1e-6 * energy.mean() + 1e-20
    while True:  # rounding can leave the matrix just short of positive definite
        gram.diagonal().add_(step)
        factor, failed = torch.linalg.cholesky_ex(gram)
        if not failed:
            return torch.cholesky_inverse(factor)
        step *= 4


@off_mps
def removal_order(
    inverse: torch.Tensor, outgoing: torch.Tensor, width: int, count: int, factors: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `count` neurons to remove, in order, and the squared error that each adds once the others make up for it.

    `inverse` is the damped Gram matrix's, and is overwritten. Columns from `width` on are never removed. Each
    column's error is multiplied by its entry in `factors`.
    """
    outgoing = outgoing.clone()
    factors = inverse.new_ones(len(inverse)) if factors is None else factors
    removable = torch.arange(len(inverse), device=inverse.device) < width
    block = max(1, min(128, width // (2 * _ROUNDS)))
    order = []
    costs = []
    for done in range(0, count, block):
        scores = _costs(inverse, outgoing, factors).where(removable, torch.inf)
        pool = scores.topk(min(4 * block, width - done), largest=False).indices
        chosen, cost = _greedy(inverse[pool][:, pool], outgoing[:, pool], factors[pool], min(block, count - done))
        gone = pool[chosen]
        _eliminate(inverse, outgoing, gone)
        removable[gone] = False
        order.append(gone)
        costs.append(cost)
    return torch.cat(order), torch.cat(costs)


def _costs(inverse: torch.Tensor, outgoing: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return factors * outgoing.square().sum(0) / inverse.diagonal()


def _eliminate(inverse: torch.Tensor, outgoing: torch.Tensor, columns: torch.Tensor) -> None:
    """Change both in place to what they are once these columns are gone, and the others make up for them."""
    update = torch.linalg.solve(inverse[columns][:, columns], inverse[columns])
    outgoing.addmm_(outgoing[:, columns], update, alpha=-1)
    inverse.addmm_(inverse[:, columns], update, alpha=-1)


def _greedy(
    inverse: torch.Tensor, outgoing: torch.Tensor, factors: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Exact removal one at a time within a small pool. Taken together, both of two duplicates would look free."""
    available = torch.ones(len(inverse), dtype=torch.bool, device=inverse.device)
    chosen = []
    costs = []
    for _ in range(count):
        cost, index = _costs(inverse, outgoing, factors).where(available, torch.inf).min(0)
        row = inverse[index] / inverse[index, index]
        outgoing = outgoing.addr(outgoing[:, index], row, alpha=-1)
        inverse = inverse.addr(inverse[:, index], row, alpha=-1)
        available[index] = False
        chosen.append(index)
        costs.append(cost)
    return torch.stack(chosen), torch.stack(costs)


@off_mps
def rank_units(
    inverse: torch.Tensor, outgoing: torch.Tensor, units: Units, factors: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `removal_order`, for all units of any kind. A unit that feeds several columns loses them together.

    `factors` are for units of one column only.
    """
    if units.columns_each == 1:
        return removal_order(inverse, outgoing, units.count, units.count, factors)
    outgoing = outgoing.clone()
    columns = torch.arange(units.count * units.columns_each, device=inverse.device).view(units.count, -1)
    remaining = list(range(units.count))
    order = []
    costs = []
    while remaining:
        errors = []
        for unit in remaining:
            weights = outgoing[:, columns[unit]]
            unit_inverse = inverse[columns[unit]][:, columns[unit]]
            errors.append((weights.T * torch.linalg.solve(unit_inverse, weights.T)).sum())
        cost, position = torch.stack(errors).min(0)
        order.append(remaining.pop(int(position)))
        costs.append(cost)
        _eliminate(inverse, outgoing, columns[order[-1]])
    return torch.tensor(order, device=inverse.device), torch.stack(costs)


def remove_units(units: Units, gram: torch.Tensor, gone: torch.Tensor) -> None:
    """Remove these units, and refit the others. `gram` is that of the columns, damped."""
    offsets = torch.arange(units.columns_each, device=gone.device)
    gone_columns = (gone[:, None] * units.columns_each + offsets).flatten()
    kept_columns, outgoing = refit(gram, units.outgoing(), gone_columns)
    first_columns = kept_columns[: (units.count - len(gone)) * units.columns_each : units.columns_each]
    units.keep(first_columns // units.columns_each, outgoing)


@off_mps
def refit(gram: torch.Tensor, outgoing: torch.Tensor, gone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The columns that remain, and outgoing weights with which they best stand in for those that are `gone`."""
    remains = torch.ones(len(gram), dtype=torch.bool, device=gram.device).index_fill(0, gone, False)
    kept = remains.nonzero()[:, 0]
    lost = gram[kept[:, None], gone] @ outgoing[:, gone].T
    return kept, outgoing[:, kept] + torch.cholesky_solve(lost, torch.linalg.cholesky(gram[kept[:, None], kept])).T
