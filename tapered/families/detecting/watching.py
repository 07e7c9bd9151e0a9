"""Records what each module of a model is given and gives."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import nn


class Call(NamedTuple):
    """One module's last call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def state(self) -> Any:
        """What the module was given to work on."""
        return self.args[0] if self.args else self.kwargs.get("hidden_states")


Calls = dict[nn.Module, Call]


def state_of(output: Any) -> Any:
    """The state in what a layer or a block returns, which may be a tuple that starts with it."""
    return output[0] if isinstance(output, tuple | list) else output


def with_state(output: Any, state: torch.Tensor) -> Any:
    """What a layer or a block returns, with another state in it."""
    return (state, *output[1:]) if isinstance(output, tuple | list) else state


def watch(body: nn.Module, ids: torch.Tensor, **options: Any) -> tuple[Calls, torch.Tensor]:
    """Run a base model. Returns each module's call, and the last state."""
    calls: Calls = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls[module] = Call(args, kwargs, output)

    with contextlib.ExitStack() as hooks:
        for module in body.modules():
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        outputs = body(input_ids=ids, use_cache=False, **options)
    return calls, outputs[0]
