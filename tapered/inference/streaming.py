"""Runs a model in float32 on a device while only the part at work is there."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn

from ..aliases import Model


@contextlib.contextmanager
def resident(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Hold the module's weights on `device` in float32, then go back to their own storage."""
    stored = [(t, t.data) for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    try:
        for tensor, data in stored:
            tensor.data = data.to(device, torch.float32)
        yield
    finally:
        for tensor, data in stored:
            tensor.data = data


@contextlib.contextmanager
def streamed(model: Model, device: torch.device) -> Iterator[None]:
    """Make each part of `model` resident for the length of its own call."""
    body = model.base_model
    parts = [part for part in body.children() if part is not body.decoder_layers]
    with contextlib.ExitStack() as hooks:
        for part in (*parts, *body.decoder_layers, model.get_output_embeddings()):
            visit = hooks.enter_context(contextlib.ExitStack())
            enter = functools.partial(
                lambda module, _, visit: visit.enter_context(resident(module, device)), visit=visit
            )
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(lambda *_, visit=visit: visit.close()))
        yield
