"""The choice of one width for all layers, and of the layers that stay. Any runtime holds such a shape unpadded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...configuration.model_shape import Kind
from .choosing import LayerOffer


@dataclass(frozen=True)
class _Choice:
    width: int
    leaving: list[int]  # the indices of layers
    harm: float
    shortfall: float  # the parameters that it saves too few


def choose_evenly(layers: Sequence[LayerOffer], excess: float) -> None:
    """Change the offers so that `excess` parameters are saved with the least harm, or else as many as can be."""
    mlps = [layer.blocks[Kind.MLP] for layer in layers if Kind.MLP in layer.blocks]
    step = mlps[0].step if mlps else 1
    widest = max((mlp.count for mlp in mlps), default=0)
    choices = [_with_width(layers, width, excess) for width in (*range(step, widest, step), widest)]
    # The narrowest comes first, and so stands if no choice saves enough.
    best = min(choices, key=lambda choice: choice.harm if choice.shortfall <= 0 else math.inf)
    for mlp in mlps:
        mlp.count = min(mlp.count, best.width)
    for index in best.leaving:
        layers[index].is_gone = True


def _with_width(layers: Sequence[LayerOffer], width: int, excess: float) -> _Choice:
    """Narrow every layer to `width`, and then drop those that are worth least until enough is saved."""
    total_harm = 0.0
    may_leave = []
    for index, layer in enumerate(layers):
        harm = 0.0
        saving = 0
        mlp = layer.blocks.get(Kind.MLP)
        if mlp is not None and mlp.count > width:
            harm = mlp.harm_of(mlp.count - width)
            saving = (mlp.count - width) * mlp.price
        total_harm += harm
        excess -= saving
        if layer.harm is not None and layer.parameters > saving:
            may_leave.append((max(layer.harm - harm, 0.0), layer.parameters - saving, index))

    leaving = []
    for harm, saving, index in sorted(may_leave, key=lambda offer: offer[0] / offer[1]):
        if excess <= 0:
            break
        leaving.append(index)
        total_harm += harm
        excess -= saving
    return _Choice(width, leaving, total_harm, excess)
