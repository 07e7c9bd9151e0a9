"""Depth-weighted averaging (DenseFormer): Y_i is a learned sum of the earlier layers' outputs X_j."""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable


class DepthWeightedAverage(nn.Module):
    """All the DWA weights of a model.

    Each is stored as its offset from the identity, so Y_i = X_i + sum_j offset_ij X_j. Zero is then the start that
    changes nothing: weight decay pulls towards it, and bfloat16 holds the small steps that it would lose next to 1.
    """

    def __init__(self, layers: int, dilation: int, period: int) -> None:
        super().__init__()
        self.layers, self.dilation, self.period = layers, dilation, period
        self.spans: dict[int, tuple[int, int]] = {}
        count = 0
        for depth in range(period, layers + 1, period):
            self.spans[depth] = (count, count + len(self.sources(depth)))
            count += len(self.sources(depth))
        self.offsets = nn.Parameter(torch.zeros(count))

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
        stack = history.push(depth, state)
        if depth not in self.spans:
            return state
        start, stop = self.spans[depth]
        return state + stack.weighted_sum(self.offsets[start:stop].to(state.dtype)).view_as(state)

    def extra_repr(self) -> str:
        return f"dilation={self.dilation}, period={self.period}"


class History:
    """The states that a later average will read. Depths that are equal modulo the dilation share a stack."""

    def __init__(self, dilation: int, last_readers: dict[int, int]) -> None:
        self.dilation = dilation
        self.last_readers = last_readers
        self.stacks: dict[int, PlainStack | BufferedStack] = {}

    def needs(self, depth: int) -> bool:
        return depth <= self.last_readers.get(depth % self.dilation, -1)

    def push(self, depth: int, state: torch.Tensor) -> "PlainStack | BufferedStack":
        slot, residue = divmod(depth, self.dilation)
        last = self.last_readers[residue]
        if slot == 0:
            # The compiler fuses the plain formula, and cannot trace the buffer's aliasing.
            compiling = torch.compiler.is_compiling()
            self.stacks[residue] = PlainStack() if compiling else BufferedStack(last // self.dilation + 1, state)
        stack = self.stacks.pop(residue) if depth == last else self.stacks[residue]
        stack.push(state)
        return stack


class PlainStack:
    """The formula as written: one multiply and add for each state."""

    def __init__(self) -> None:
        self.states: list[torch.Tensor] = []

    def push(self, state: torch.Tensor) -> None:
        self.states.append(state)

    def weighted_sum(self, weights: torch.Tensor) -> torch.Tensor:
        total = weights[0] * self.states[0]
        for index in range(1, len(self.states)):
            total = total + weights[index] * self.states[index]
        return total


class BufferedStack:
    """The states as rows of one buffer, so that an average is one matrix product however many states it reads.

    Autograd cannot follow writes to a buffer whose rows it has saved. So `link`, a tensor with the stack's shape and
    no storage, stands for the stack in the graph. Its gradient is one more buffer, handed back from depth to depth,
    which keeps memory linear in depth.
    """

    def __init__(self, capacity: int, like: torch.Tensor) -> None:
        self.buffer = like.new_empty(capacity, like.numel())
        self.size = 0
        self.link: torch.Tensor | None = None

    def push(self, state: torch.Tensor) -> None:
        self.buffer[self.size].view_as(state).copy_(state.detach())
        self.size += 1
        if torch.is_grad_enabled():
            self.link = _Push.apply(state, self.link, self.size)

    def weighted_sum(self, weights: torch.Tensor) -> torch.Tensor:
        rows = self.buffer[: self.size]
        if not torch.is_grad_enabled():
            return _matmul(weights[None], rows)
        total, self.link = _WeightedSum.apply(weights, self.link, rows)
        return total


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # `out=` opts out of autocast, which would round the residual stream and copy the whole stack to do it.
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


class _Push(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: torch.Tensor, link: torch.Tensor | None, size: int) -> torch.Tensor:
        ctx.shape = state.shape
        return state.new_empty_strided((size, state.numel()), (0, 0))

    @staticmethod
    def backward(ctx: Any, stack_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return stack_grad[-1].view(ctx.shape), stack_grad[:-1] if len(stack_grad) > 1 else None, None


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: torch.Tensor, link: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Not save_for_backward: later pushes write other rows of the same buffer, which autograd takes for a fault.
        ctx.weights, ctx.rows = weights.detach().clone(), rows
        return _matmul(weights[None], rows), rows.new_empty_strided(rows.shape, (0, 0))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor | None, stack_grad: torch.Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return None, stack_grad, None
        weights = ctx.weights[:, None]
        stack_grad = weights * grad if stack_grad is None else stack_grad.addcmul_(weights, grad)
        return _matmul(grad, ctx.rows.T)[0], stack_grad, None
