"""One ranking of all that can go: a few units of a block, a whole block, or a whole layer.

Each move is judged by its harm for each parameter that it saves. The best is made, again and again, until enough are
saved. A block also takes a fixed time to run however thin it is, so a move that empties one is credited with that.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ...configuration.model_shape import BLOCK_KINDS, Kind
from ...configuration.schedules import WIDTH_MULTIPLE


@dataclass
class BlockOffer:
    """What one block could lose, and has lost so far.

    Args:
        harms: Of each of its units, in the order of removal.
        price: The parameters of one unit.
        step: Units go in runs that leave a multiple of this, and at least this many.
        fixed_price: Its parameters beside the units', such as its norms, or `None` if it may not be emptied.
    """

    harms: torch.Tensor
    price: int = 1
    step: int = 1
    fixed_price: int | None = None
    count: int = field(init=False)

    def __post_init__(self) -> None:
        self.count = len(self.harms)
        self._harm_sums = [0.0, *self.harms.double().cumsum(0).tolist()]

    def harm_of(self, units: int) -> float:
        """Of the next `units` to go."""
        gone = len(self.harms) - self.count
        return self._harm_sums[gone + units] - self._harm_sums[gone]

    @property
    def harm_so_far(self) -> float:
        return self._harm_sums[len(self.harms) - self.count]


@dataclass
class LayerOffer:
    """What one layer could lose. `harm` is that of the whole layer, or `None` if it may not go as a whole."""

    blocks: dict[Kind, BlockOffer]
    parameters: int = 0  # all that it still has
    harm: float | None = None
    is_gone: bool = False


@dataclass(frozen=True)
class _Move:
    kind: Kind
    units: int
    harm: float
    saving: int
    blocks_emptied: int = 0


def choose(layers: Sequence[LayerOffer], excess: float, block_time: int = 0, is_exact: bool = False) -> None:
    """Change the offers until `excess` parameters are saved, or nothing more can go.

    Args:
        block_time: The number of parameters that take as long to run as a block's fixed costs.
        is_exact: Shorten the last run of units, so as to save no more than is asked.
    """

    def cost(move: _Move) -> float:
        # What is saved beyond the excess is worth nothing, so a large move late must be cheap as a whole.
        needed_share = min(1, excess / move.saving)
        return move.harm / ((move.saving + block_time * move.blocks_emptied) * needed_share)

    queue = [(0.0, index) for index in range(len(layers))]
    while queue and excess > 0:
        _, index = heapq.heappop(queue)
        moves = _moves(layers[index], excess if is_exact else math.inf)
        if not moves:
            continue
        best = min(moves, key=cost)
        if queue and cost(best) > queue[0][0]:  # its place in the queue was out of date
            heapq.heappush(queue, (cost(best), index))
            continue
        _make(layers[index], best)
        excess -= best.saving
        heapq.heappush(queue, (0.0, index))


def round_down(layers: Sequence[LayerOffer]) -> int:
    """Leave each block a multiple of its step, if it has that many units. Returns the parameters saved."""
    saved = 0
    for layer in layers:
        for kind, block in layer.blocks.items():
            units = block.count % block.step if block.count > block.step else 0
            _make(layer, _Move(kind, units, 0.0, units * block.price))
            saved += units * block.price
    return saved


def _moves(layer: LayerOffer, most_saving: float) -> list[_Move]:
    if layer.is_gone:
        return []
    moves = []
    blocks = {kind: block for kind, block in layer.blocks.items() if block.count}
    for kind, block in blocks.items():
        if block.count > block.step:
            units = block.count % block.step or block.step
            if units * block.price > most_saving:
                units = math.ceil(most_saving / block.price)
            moves.append(_Move(kind, units, block.harm_of(units), units * block.price))
        if block.fixed_price is not None:
            saving = block.count * block.price + block.fixed_price
            moves.append(_Move(kind, block.count, block.harm_of(block.count), saving, blocks_emptied=1))
    if layer.harm is not None and layer.parameters:
        harm_left = layer.harm - sum(block.harm_so_far for block in layer.blocks.values())
        emptied = len(layer.blocks) - len(blocks)
        blocks_left = len(BLOCK_KINDS) - emptied
        moves.append(_Move(Kind.LAYERS, 1, max(harm_left, 0.0), layer.parameters, blocks_left))
    return moves


def _make(layer: LayerOffer, move: _Move) -> None:
    layer.parameters -= move.saving
    if move.kind is Kind.LAYERS:
        layer.is_gone = True
    else:
        layer.blocks[move.kind].count -= move.units


def allocate(
    curves: list[torch.Tensor],
    total: int,
    multiple: int = WIDTH_MULTIPLE,
    round_all: bool = False,
) -> list[int]:
    """Widths that sum to `total`, given the harm of each layer's neurons in the order of removal.

    With `round_all` every width is a multiple, and the sum may fall short of `total`.
    """
    if round_all:
        curves = [curve[len(curve) % multiple :] for curve in curves]
        total -= total % multiple
    excess = sum(len(curve) for curve in curves) - total
    if excess <= 0:
        return _share_surplus(curves, -excess, multiple)
    blocks = [BlockOffer(curve, step=multiple) for curve in curves]
    choose([LayerOffer({Kind.MLP: block}) for block in blocks], excess, is_exact=True)
    return [block.count for block in blocks]


def _share_surplus(curves: list[torch.Tensor], surplus: int, multiple: int) -> list[int]:
    """No curve reaches past a layer's width, so new neurons go in proportion to what its weakest half is worth."""
    needs = [curve[: len(curve) // 2 + 1].mean().item() + 1e-30 for curve in curves]
    added = [0] * len(curves)
    while surplus > 0:
        neediest = min(range(len(curves)), key=lambda index: (added[index] + multiple / 2) / needs[index])
        added[neediest] += min(multiple, surplus)
        surplus -= multiple
    return [len(curve) + extra for curve, extra in zip(curves, added, strict=True)]
