"""Runs a model in float32 on a device while only the part at work is there."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn

from ..aliases import Model


@contextlib.contextmanager
def resident(module: nn.Module, device: torch.device, recurse: bool = True) -> Iterator[None]:
    """Hold the module's tensors on `device`, the weights in float32, then go back to their own storage."""
    stored = [(tensor, tensor.data) for tensor in (*module.parameters(recurse), *module.buffers(recurse))]
    try:
        for tensor, data in stored:
            tensor.data = data.to(device, torch.float32 if data.is_floating_point() else data.dtype)
        yield
    finally:
        for tensor, data in stored:
            tensor.data = data


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@contextlib.contextmanager
def streamed(model: Model, device: torch.device) -> Iterator[None]:
    """Make each large part of `model` resident for the length of its own call."""
    body = model.base_model
    parts = [part for part in body.children() if part is not body.decoder_layers]
    large = [part for part in parts if _size(part) > _size(body.decoder_layers[0])]
    with contextlib.ExitStack() as hooks:
        # The rest stays, since a model may read it with no call, as it does a table of positions.
        for module in (model, body, *(part for part in parts if part not in large)):
            hooks.enter_context(resident(module, device, recurse=module in parts))
        for part in (*large, *body.decoder_layers, model.get_output_embeddings()):
            visit = hooks.enter_context(contextlib.ExitStack())
            enter = functools.partial(
                lambda module, _, visit: visit.enter_context(resident(module, device)), visit=visit
            )
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(lambda *_, visit=visit: visit.close()))
        yield
