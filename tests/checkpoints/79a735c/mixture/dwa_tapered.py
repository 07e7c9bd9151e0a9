"""Depth-weighted averaging (DenseFormer): Y_i is a learned sum of the earlier layers' outputs X_j."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn


class DepthWeightedAverage(nn.Module):
    """A model's DWA weights, as offsets from the identity: Y_i = X_i + sum_j offset_ij X_j. Zero then changes nothing:
    weight decay pulls towards it, and bfloat16 holds the small steps that it would lose next to 1."""

    def __init__(self, layers: int, dilation: int, period: int) -> None:
        super().__init__()
        self.layers, self.dilation, self.period = layers, dilation, period
        depths = range(period, layers + 1, period)
        bounds = list(accumulate((len(self.sources(depth)) for depth in depths), initial=0))
        self.spans = dict(zip(depths, pairwise(bounds), strict=True))
        self.offsets = nn.Parameter(torch.zeros(bounds[-1]))

    def sources(self, depth: int) -> range:
        """The depths j that the average at `depth` reads."""
        return range(depth % self.dilation, depth + 1, self.dilation)

    def matrix(self) -> torch.Tensor:
        """The weights a_ij, as `(layers + 1, layers + 1)`. A depth with no average has the identity's row."""
        weights = torch.eye(self.layers + 1)
        for depth, (start, stop) in self.spans.items():
            weights[depth, list(self.sources(depth))] += self.offsets[start:stop].detach().float().cpu()
        return weights

    def new_history(self, exit_depth: int) -> "History":
        """Empty storage for one forward pass that stops at `exit_depth`."""
        return History(self.dilation, {depth % self.dilation: depth for depth in self.spans if depth <= exit_depth})

    def forward(self, state: torch.Tensor, depth: int, history: "History") -> torch.Tensor:
        """Record X_depth, and return Y_depth."""
        weights = self.offsets[slice(*self.spans[depth])] if depth in self.spans else None
        total = history.push(depth, state, weights)
        return state if total is None else state + total.view_as(state).to(state.dtype)

    def extra_repr(self) -> str:
        return f"dilation={self.dilation}, period={self.period}"


class History:
    """The states that a later average will read. Depths that are equal modulo the dilation share a stack: the rows of
    one buffer, so that an average is one matrix product however many states it reads."""

    def __init__(self, dilation: int, last_readers: dict[int, int]) -> None:
        self.dilation, self.last_readers = dilation, last_readers
        self.stacks: dict[int, tuple[Any, Any]] = {}  # the buffer, and the states so far

    def needs(self, depth: int) -> bool:
        return depth <= self.last_readers.get(depth % self.dilation, -1)

    def push(self, depth: int, state: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor | None:
        """Add a state to its stack, and return the stack's weighted sum if there are weights."""
        slot, residue = divmod(depth, self.dilation)
        buffer, rows = self.stacks.pop(residue, (None, None))
        # Neither can follow the buffer's aliasing, and the compiler fuses the plain formula.
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            rows = [*(rows or []), state]
            total: Any = None if weights is None else sum(weights[j] * row for j, row in enumerate(rows))
        else:
            buffer = _new_buffer(self.last_readers[residue] // self.dilation + 1, state) if slot == 0 else buffer
            push = _Push.apply if torch.is_grad_enabled() else _push
            total, rows = push(state, None if weights is None else weights.to(buffer.dtype), rows, buffer, slot)
        if depth < self.last_readers[residue]:
            self.stacks[residue] = buffer, rows
        return total


def _new_buffer(rows: int, like: torch.Tensor) -> torch.Tensor:
    device, dtype = like.device.type, like.dtype
    if device != "meta" and torch.is_autocast_enabled(device):  # float16 states then grow to float32
        dtype = torch.promote_types(dtype, torch.get_autocast_dtype(device))
    return like.new_empty(rows, like.numel(), dtype=dtype)


def _push(state: torch.Tensor, weights: torch.Tensor | None, _: object, buffer: torch.Tensor, slot: int) -> Any:
    buffer[slot].view_as(state).copy_(state)
    rows = buffer.data[: slot + 1]  # through `data`, autograd does not take a write to a later row for a fault
    # `out=` opts out of autocast, which would round the residual stream and copy the whole stack to do it.
    return None if weights is None else torch.mm(weights[None], rows, out=rows.new_empty(1, rows.shape[1])), rows


class _Push(torch.autograd.Function):
    """`rows = cat([earlier, state])` with no copy, and `weights @ rows`. The gradient of the rows is one more buffer,
    handed back from depth to depth, which keeps memory linear in depth."""

    @staticmethod
    def forward(ctx: Any, state: torch.Tensor, weights: torch.Tensor | None, *stack: Any) -> Any:
        total, rows = _push(state, weights, *stack)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weights, rows)
        ctx.shape = state.shape
        return total, rows

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, rows_grad: torch.Tensor | None) -> Any:
        (weights, rows), weights_grad = ctx.saved_tensors, None
        if grad is not None:
            add = torch.addcmul if torch.is_grad_enabled() else torch.Tensor.addcmul_  # on for a second derivative
            rows_grad = weights[:, None] * grad if rows_grad is None else add(rows_grad, weights[:, None], grad)
            weights_grad = (grad @ rows.T)[0]
        if rows_grad is None:
            return (None,) * 5
        return rows_grad[-1].view(ctx.shape), weights_grad, rows_grad[:-1] if len(rows) > 1 else None, None, None
