"""Decoder layers that can be skipped and averaged, and the per-call state that steers them."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch


class DepthPass:
    """The state of one forward pass. It travels as a keyword argument, so concurrent calls share nothing."""

    def __init__(self, exit_depth: int, dwa: Any = None, keep: Container[int] = ()) -> None:
        self.exit_depth = exit_depth
        self.dwa = dwa
        self.history = None if dwa is None else dwa.new_history(exit_depth)
        self.keep = keep
        self.states: dict[int, torch.Tensor] = {}  # Y_k, for each depth k in `keep`

    def run(self, depth: int, layer: Callable[..., Any], state: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Turn Y_(depth - 1) into Y_depth, or pass it on untouched past the exit."""
        if depth > self.exit_depth:
            return state
        if depth == 1:
            state = self.advance(0, state)
        return self.advance(depth, layer(state, *args, **kwargs))

    def advance(self, depth: int, state: torch.Tensor) -> torch.Tensor:
        """Turn X_depth into Y_depth."""
        if self.history is not None and self.history.needs(depth):
            state = self.dwa(state, depth, self.history)
        if depth in self.keep:
            self.states[depth] = state
        return state


class TaperedLayerMixin:
    """Hands a layer's call to the `DepthPass`.

    This is `__call__` and not `forward` so that it stays outside gradient checkpointing: the history is written
    once, and is not part of what the backward pass recomputes.
    """

    depth: int

    def __call__(self, *args: Any, depth_pass: DepthPass | None = None, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        return call(*args, **kwargs) if depth_pass is None else depth_pass.run(self.depth, call, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class has no importable name, so pickle is told how to make it again.
        return _empty_layer, (self.stock_class,), self.__getstate__()  # type: ignore[attr-defined]


@functools.cache
def layer_class(stock: type) -> type:
    """The tapered subclass of a stock layer. It keeps the name, by which `device_map` and FSDP find layers."""
    return type(stock.__name__, (TaperedLayerMixin, stock), {"__module__": __name__, "stock_class": stock})


def _empty_layer(stock: type) -> Any:
    return object.__new__(layer_class(stock))
