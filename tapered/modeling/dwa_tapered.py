"""Depth-weighted averaging (DenseFormer): Y_i is a learned sum of the earlier layers' outputs X_j."""

from typing import Any

import torch
from torch import Tensor, nn


class DepthWeightedAverage(nn.Module):
    """A model's DWA weights, as offsets from the identity: Y_i = X_i + sum_j offset_ij X_j.

    Zero then changes nothing. Weight decay pulls towards it, and bfloat16 holds the small steps that it would lose
    next to 1.
    """

    def __init__(self, layers: int, dilation: int, period: int) -> None:
        super().__init__()
        self.layers = layers
        self.dilation = dilation
        self.period = period
        self.spans: dict[int, tuple[int, int]] = {}  # for each depth with an average, where its weights are
        count = 0
        for depth in range(period, layers + 1, period):
            start = count
            count += len(self.sources(depth))
            self.spans[depth] = (start, count)
        self.offsets = nn.Parameter(torch.zeros(count))

    def sources(self, depth: int) -> range:
        """The depths j that the average at `depth` reads."""
        return range(depth % self.dilation, depth + 1, self.dilation)

    def matrix(self) -> Tensor:
        """The weights a_ij, as `(layers + 1, layers + 1)`. A depth with no average has the identity's row."""
        weights = torch.eye(self.layers + 1)
        for depth, (start, stop) in self.spans.items():
            weights[depth, list(self.sources(depth))] += self.offsets[start:stop].detach().float().cpu()
        return weights

    def new_history(self, exit_depth: int) -> "History":
        """Empty storage for one forward pass that stops at `exit_depth`."""
        last_readers = {depth % self.dilation: depth for depth in self.spans if depth <= exit_depth}
        return History(self.dilation, last_readers)

    def forward(self, state: Tensor, depth: int, history: "History") -> Tensor:
        """Record X_depth, and return Y_depth."""
        weights = None
        if depth in self.spans:
            start, stop = self.spans[depth]
            weights = self.offsets[start:stop]
        total = history.push(depth, state, weights)
        if total is None:
            return state
        return state + total.view_as(state).to(state.dtype)

    def extra_repr(self) -> str:
        return f"dilation={self.dilation}, period={self.period}"


class History:
    """The states that a later average will read.

    Depths that are equal modulo the dilation share a stack. A stack's states are the rows of one buffer, so an average
    is one matrix product however many states it reads.

    Args:
        dilation: The DWA's.
        last_readers: For each remainder modulo the dilation, the last depth whose average reads that stack.
    """

    def __init__(self, dilation: int, last_readers: dict[int, int]) -> None:
        self.dilation = dilation
        self.last_readers = last_readers
        self.stacks: dict[int, tuple[Any, Any]] = {}  # the buffer, and the states so far

    def needs(self, depth: int) -> bool:
        """Whether any average reads the state at `depth`."""
        return depth <= self.last_readers.get(depth % self.dilation, -1)

    def push(self, depth: int, state: Tensor, weights: Tensor | None) -> Tensor | None:
        """Add a state to its stack, and return the stack's weighted sum if there are weights."""
        slot, remainder = divmod(depth, self.dilation)
        last_reader = self.last_readers[remainder]
        buffer, rows = self.stacks.pop(remainder, (None, None))
        total: Any = None
        # Neither the compiler nor torch.func can follow the buffer's aliasing. The compiler fuses the plain formula.
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            rows = [*(rows or []), state]
            if weights is not None:
                total = sum(weights[index] * row for index, row in enumerate(rows))
        else:
            if slot == 0:
                buffer = _new_buffer(last_reader // self.dilation + 1, state)
            if weights is not None:
                weights = weights.to(buffer.dtype)
            if torch.is_grad_enabled():
                total, rows = _Push.apply(state, weights, rows, buffer, slot)
            else:
                total, rows = _push(state, weights, buffer, slot)
        if depth < last_reader:
            self.stacks[remainder] = (buffer, rows)
        return total


def _new_buffer(rows: int, like: Tensor) -> Tensor:
    device = like.device.type
    dtype = like.dtype
    if device != "meta" and torch.is_autocast_enabled(device):  # float16 states then grow to float32
        dtype = torch.promote_types(dtype, torch.get_autocast_dtype(device))
    return like.new_empty(rows, like.numel(), dtype=dtype)


def _push(state: Tensor, weights: Tensor | None, buffer: Tensor, slot: int) -> tuple[Tensor | None, Tensor]:
    buffer[slot].view_as(state).copy_(state)
    rows = buffer.data[: slot + 1]  # through `data`, autograd does not take a write to a later row for a fault
    if weights is None:
        return None, rows
    # `out=` opts out of autocast, which would round the residual stream and copy the whole stack to do it.
    total = torch.mm(weights[None], rows, out=rows.new_empty(1, rows.shape[1]))
    return total, rows


class _Push(torch.autograd.Function):
    """Computes `rows = cat([earlier, state])` with no copy, and `weights @ rows`.

    The gradient of the rows is one more buffer, handed back from depth to depth, which keeps memory linear in depth.
    """

    @staticmethod
    def forward(ctx: Any, state: Tensor, weights: Tensor | None, earlier: Any, buffer: Tensor, slot: int) -> Any:
        # `earlier` is in the buffer already. It is an argument so that its gradient has somewhere to go.
        total, rows = _push(state, weights, buffer, slot)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weights, rows)
        ctx.shape = state.shape
        return total, rows

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor | None, rows_grad: Tensor | None) -> Any:
        weights, rows = ctx.saved_tensors
        weights_grad = None
        if total_grad is not None:
            weights_grad = (total_grad @ rows.T)[0]
            if rows_grad is None:
                rows_grad = weights[:, None] * total_grad
            elif torch.is_grad_enabled():  # a second derivative is wanted, so nothing may change in place
                rows_grad = rows_grad.addcmul(weights[:, None], total_grad)
            else:
                rows_grad.addcmul_(weights[:, None], total_grad)
        if rows_grad is None:
            return None, None, None, None, None
        state_grad = rows_grad[-1].view(ctx.shape)
        earlier_grad = rows_grad[:-1] if len(rows) > 1 else None
        return state_grad, weights_grad, earlier_grad, None, None
