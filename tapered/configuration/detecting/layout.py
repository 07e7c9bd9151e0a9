"""Finds a decoder's layers, MLP and final norm by watching a tiny copy of it run."""

import contextlib
import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...errors import TaperedError
from ..neurons import Mlp
from .miniature import VOCABULARY

Calls = dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any], Any]]


@dataclass(frozen=True)
class Layout:
    layers: str
    final_norm: str
    mlp: Mlp
    layer_classes: tuple[type, ...]
    returned: int  # the length of the tuple that a layer returns, if it does
    passes_keywords: bool


def head_scalings(head: Any) -> dict[str, str]:
    """The config fields that a head applies to its logits, each with its formula. The self-check finds any missed."""
    source = "" if head is None else inspect.getsource(head.forward)
    found = re.findall(
        r"([*/])=? self\.(?:config\.|model\.)?(logits?_scal(?:e|ing)|lm_head_multiplier|final_logit_softcapping)",
        source,
    )
    return {name: "soft_cap({}, config)" if "cap" in name else f"{{}} {sign} config.{name}" for sign, name in found}


def first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def watch(body: nn.Module, ids: torch.Tensor, **options: Any) -> tuple[Calls, torch.Tensor]:
    """What each module was given and gave, and the last state."""
    calls: Calls = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls[module] = args, kwargs, output

    with contextlib.ExitStack() as hooks:
        for module in body.modules():
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        return calls, body(input_ids=ids, use_cache=False, **options)[0]


def find_layout(body: PreTrainedModel) -> Layout:
    lists = {name: part for name, part in body.named_children() if isinstance(part, nn.ModuleList)}
    found = [name for name, part in lists.items() if len(part) == body.config.num_hidden_layers]
    if len(found) != 1:
        raise TaperedError("its base model has no one list of layers")
    layers, spec = lists[found[0]], _find_mlp(lists[found[0]], body.config.hidden_size)
    calls, last = watch(body, torch.randint(3, VOCABULARY, (2, 6)), tapered_probe=True)
    norms = (name for name, part in body.named_children() if part in calls and "norm" in type(part).__name__.lower())
    final = [name for name in norms if torch.equal(calls[getattr(body, name)][2].reshape(-1), last.reshape(-1))]
    if not final:
        raise TaperedError("it has no final norm for an exit to go through")
    (args, kwargs, output), layer = calls[layers[-1]], layers[-1]
    made = first(calls[getattr(layer, spec.name)][2])
    readers = (name for name, part in layer.named_children() if part in calls and first(calls[part][0] or None) is made)
    output_norm = next((name for name in readers if "norm" in name), None)
    mlp = Mlp(
        spec.inputs, spec.output, spec.name, False, not _is_plain(layer, spec.name, output_norm, calls), output_norm
    )
    returned = max(2, len(output)) if isinstance(output, tuple | list) else 0
    passes = bool(args) and "tapered_probe" in kwargs
    return Layout(found[0], final[0], mlp, tuple(dict.fromkeys(map(type, layers))), returned, passes)


def _find_mlp(layers: nn.ModuleList, hidden: int) -> Mlp:
    names = [name for name, _ in layers[0].named_children() if re.search("mlp|feed_?forward|ffn|moe", name, re.I)]
    names = [n for n in names if all(any(getattr(layer, n, nn.Identity()).children()) for layer in layers)]
    names = [n for n in names if hasattr(getattr(layers[-1], n), "experts")] or names
    if len(names) != 1:
        raise TaperedError("its layers do not each have one MLP module, so there is no width to taper")
    spec = Mlp(name=names[0])
    for mlp in (getattr(layer, spec.name) for layer in layers):
        if hasattr(mlp, "experts"):
            shapes = {name: weight.shape for name, weight in mlp.experts.named_parameters()}
            if shapes.keys() != {"gate_up_proj", "down_proj"} or shapes["down_proj"][1] != hidden:
                raise TaperedError("its experts are not stored as a gate_up_proj and a down_proj alone")
            continue
        linears = {name: part for name, part in mlp.named_children() if isinstance(part, nn.Linear)}
        outputs = [name for name, part in linears.items() if part.out_features == hidden != part.in_features]
        inputs = tuple(name for name, part in linears.items() if part.in_features == hidden != part.out_features)
        if len(outputs) != 1 or not inputs or len(inputs) + 1 != len(linears):
            raise TaperedError("its MLP is not linear maps into its neurons and one out of them")
        spec = Mlp(inputs, outputs[0], spec.name)
    return spec


def _is_plain(layer: Any, name: str, output_norm: str | None, calls: Calls) -> bool:
    """Whether the MLP takes each token alone, and the layer adds what it gives. Only then can cutting tune it."""
    mlp, (args, kwargs, whole) = getattr(layer, name), calls[layer]
    given, named, made = calls[mlp]
    if (
        len(given) != 1
        or named
        or not torch.is_tensor(made)
        or not torch.allclose(mlp(given[0].flip(1)).flip(1), made, atol=1e-5)
    ):
        return False
    last = getattr(layer, output_norm or name)
    with last.register_forward_hook(lambda *call: call[-1] + 1):
        moved = first(layer(*args, **kwargs)) - first(whole)
    return torch.allclose(moved, torch.tensor(float(getattr(layer, "residual_multiplier", 1))), atol=1e-3)
