"""An attention block as a set of groups: each is one key-value head, with the query heads that read it."""

from typing import Any

from torch import nn

from ..modeling.family_tapered import Attention
from .units import Units


class AttentionGroups(Units):
    """Reads and changes the attention of a layer, which has `count` groups. Rebuild the model before running it."""

    def __init__(self, layer: nn.Module, spec: Attention, count: int) -> None:
        block = getattr(layer, spec.name)
        inputs = [getattr(block, name) for name in spec.inputs]
        output = getattr(block, spec.output)
        super().__init__(inputs, output, columns_each=output.weight.shape[1] // count)

    def rows_each(self, projection: Any) -> list[int]:
        rows = len(projection.weight) // self.count
        if len(self.inputs) > 1:
            return [rows]
        queries = self.columns_each
        head_size = (rows - queries) // 2
        return [queries, head_size, head_size]
