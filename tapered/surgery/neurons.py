"""An MLP as a set of neurons, whatever way its family lays out the weights."""

from typing import Any

from torch import nn

from ..modeling.family_tapered import Mlp
from .units import Units


class Neurons(Units):
    """Reads and changes the MLP of a layer in place."""

    def __init__(self, layer: nn.Module, spec: Mlp) -> None:
        self.spec = spec
        self.mlp: Any = getattr(layer, spec.name)
        inputs = [getattr(self.mlp, name) for name in spec.inputs]
        super().__init__(inputs, getattr(self.mlp, spec.output), transposed=spec.transposed)

    @property
    def width(self) -> int:
        return self.count

    def rows_each(self, projection: Any) -> list[int]:
        runs = len(self._matrix(projection)) // self.count  # two where the gate and the up projection are fused
        return [1] * runs
