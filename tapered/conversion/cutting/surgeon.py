"""Second-order neuron selection and least-squares refit, in the manner of Optimal Brain Surgeon."""

import torch

from ...devices import off_mps
from ...errors import TaperedError

_FLOOR = 0.01  # times the median neuron's energy: a neuron silent on this text may still matter on another
_PRIOR_TOKENS_PER_NEURON = 0.5
_ROUNDS = 24  # the candidates are re-ranked this many times on the way to removing half the neurons


@off_mps
def damp(gram: torch.Tensor, tokens: int) -> torch.Tensor:
    """Add to the diagonal in place, and return the inverse.

    The fewer tokens there are for each neuron, the less the fit trusts their correlations.
    """
    if not gram.isfinite().all():
        raise TaperedError("The MLP's activations overflow or are NaN. Check the source's weights.")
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
    inverse: torch.Tensor, outgoing: torch.Tensor, width: int, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `count` neurons to remove, in order, and the squared error that each adds once the others make up for it.

    `inverse` is the damped Gram matrix's, and is overwritten. Columns from `width` on are never removed.
    """
    outgoing = outgoing.clone()
    removable = torch.arange(len(inverse), device=inverse.device) < width
    block = max(1, min(128, width // (2 * _ROUNDS)))
    order, costs = [], []
    for done in range(0, count, block):
        scores = (outgoing.square().sum(0) / inverse.diagonal()).where(removable, torch.inf)
        pool = scores.topk(min(4 * block, width - done), largest=False).indices
        chosen, cost = _greedy(inverse[pool][:, pool], outgoing[:, pool], min(block, count - done))
        gone = pool[chosen]
        update = torch.linalg.solve(inverse[gone][:, gone], inverse[gone])
        outgoing.addmm_(outgoing[:, gone], update, alpha=-1)
        inverse.addmm_(inverse[:, gone], update, alpha=-1)
        removable[gone] = False
        order.append(gone)
        costs.append(cost)
    return torch.cat(order), torch.cat(costs)


def _greedy(inverse: torch.Tensor, outgoing: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Exact removal one at a time within a small pool. Taken together, both of two duplicates would look free."""
    available = torch.ones(len(inverse), dtype=torch.bool, device=inverse.device)
    chosen, costs = [], []
    for _ in range(count):
        cost, index = (outgoing.square().sum(0) / inverse.diagonal()).where(available, torch.inf).min(0)
        row = inverse[index] / inverse[index, index]
        outgoing = outgoing.addr(outgoing[:, index], row, alpha=-1)
        inverse = inverse.addr(inverse[:, index], row, alpha=-1)
        available[index] = False
        chosen.append(index)
        costs.append(cost)
    return torch.stack(chosen), torch.stack(costs)


@off_mps
def refit(gram: torch.Tensor, outgoing: torch.Tensor, gone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The columns that remain, and outgoing weights with which they best stand in for those that are `gone`."""
    remains = torch.ones(len(gram), dtype=torch.bool, device=gram.device).index_fill(0, gone, False)
    kept = remains.nonzero()[:, 0]
    lost = gram[kept[:, None], gone] @ outgoing[:, gone].T
    return kept, outgoing[:, kept] + torch.cholesky_solve(lost, torch.linalg.cholesky(gram[kept[:, None], kept])).T
