"""What all kinds of unit within a layer have in common.

A layer is made of blocks, such as its MLP. A block is made of like units, such as neurons. Each unit has rows in the
block's input projections, and feeds some columns of its output projection. So a unit can go, and the others can be
refitted to stand in for it.
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from ..configuration.counting import count_parameters
from ..modeling.family_tapered import Attention, Mlp


class Units:
    """The like units that feed one output projection. Changes give the projections new weights, and write to none.

    Args:
        inputs: The projections that lead into the units.
        output: The one that leads out of them.
        columns_each: How many of its columns a unit feeds.
        transposed: Whether weights are stored as `(in, out)`.
    """

    def __init__(self, inputs: list[Any], output: Any, columns_each: int = 1, transposed: bool = False) -> None:
        self.inputs = inputs
        self.output = output
        self.columns_each = columns_each
        self.transposed = transposed

    def rows_each(self, projection: Any) -> list[int]:
        """A unit's rows in each run of an input projection. A fused projection has several runs, one after another."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        return self._matrix(self.output).shape[1] // self.columns_each

    @property
    def price(self) -> int:
        """The parameters that go with one unit."""
        incoming = sum(count_parameters(projection) for projection in self.inputs)
        return (incoming + self.output.weight.numel()) // self.count

    def outgoing(self) -> torch.Tensor:
        """The output projection as `(hidden, columns)`. Any bias is a last column, which is always fed 1."""
        weight = self._matrix(self.output)
        if self.output.bias is None:
            return weight
        return torch.cat([weight, self.output.bias[:, None]], dim=1)

    def keep(self, kept: torch.Tensor, outgoing: torch.Tensor) -> None:
        """Drop all units but `kept`. `outgoing` has their new outgoing weights, laid out as that method gives them."""
        for projection in self.inputs:
            weights = [run[kept] for run in self._runs(projection, self._matrix(projection))]
            biases = [run[kept] for run in self._runs(projection, projection.bias)]
            self._assign(projection, _joined(weights), _joined(biases) if biases else None)
        bias = None if self.output.bias is None else outgoing[:, -1]
        self._assign(self.output, outgoing[:, : len(kept) * self.columns_each], bias)

    def grow(self, count: int, trainable: bool = True) -> None:
        """Add units that change no output, since their outgoing weights are zero.

        With zero incoming weights too they would never get a gradient, so `trainable` ones get random weights there.
        """
        added = count - self.count
        for projection in self.inputs:
            weights = []
            for run in self._runs(projection, self._matrix(projection)):
                fresh = run.new_zeros(added, *run.shape[1:])
                if trainable:
                    typical_size = run.square().mean().sqrt()
                    fresh += torch.randn(fresh.shape).to(run) * typical_size
                weights.append(torch.cat([run, fresh]))
            biases = [nn.functional.pad(run, (0, 0, 0, added)) for run in self._runs(projection, projection.bias)]
            self._assign(projection, _joined(weights), _joined(biases) if biases else None)
        outgoing = nn.functional.pad(self._matrix(self.output), (0, added * self.columns_each))
        self._assign(self.output, outgoing, self.output.bias)

    def _matrix(self, projection: Any) -> torch.Tensor:
        weight = projection.weight.detach()
        return weight.T if self.transposed else weight

    def _runs(self, projection: Any, rows: torch.Tensor | None) -> list[torch.Tensor]:
        """A weight or a bias as runs of `(units, rows each, ...)`. A bias that is not there has none."""
        if rows is None:
            return []
        sizes = [self.count * each for each in self.rows_each(projection)]
        return [run.unflatten(0, (self.count, -1)) for run in rows.detach().split(sizes)]

    def _assign(self, projection: Any, matrix: torch.Tensor, bias: torch.Tensor | None) -> None:
        if self.transposed:
            projection.nf, projection.nx = matrix.shape
            matrix = matrix.T
        else:
            projection.out_features, projection.in_features = matrix.shape
        projection.weight = nn.Parameter(matrix.contiguous(), requires_grad=False)
        if bias is not None:
            projection.bias = nn.Parameter(bias.contiguous(), requires_grad=False)


def _joined(runs: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([run.flatten(0, 1) for run in runs])


Part = TypeVar("Part", bound=Units)


class Block(Generic[Part]):
    """A block of a layer. It has one part, or in a mixture a part for each routed expert, and all keep one count.

    `last_module` is the one that gives the parts' output.
    """

    def __init__(self, layer: nn.Module, spec: Mlp | Attention, parts: Sequence[Part], last_module: nn.Module) -> None:
        self.layer = layer
        self.spec = spec
        self.parts = parts
        self.last_module = last_module

    @property
    def count(self) -> int:
        return self.parts[0].count

    @property
    def price(self) -> int:
        """The parameters that go with one unit of every part."""
        return sum(part.price for part in self.parts)

    @property
    def whole_price(self) -> int:
        """The parameters that go if the block is left out, with its norms."""
        names = (self.spec.name, *self.spec.norms)
        return sum(count_parameters(getattr(self.layer, name)) for name in names if hasattr(self.layer, name))

    def write_back(self) -> None:
        """Call this after changing the parts. It is needed where they are not the layer's own modules."""
