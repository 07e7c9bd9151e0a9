"""Finds a decoder's layers, MLP and final norm by watching a tiny copy of it run."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..parts import Mlp
from .miniature import VOCABULARY, Unfit

Calls = dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any], Any]]


class Hints(TypedDict, total=False):
    """What `register_family` may be told. Names are those of attributes.

    Args:
        layers: The base model's list of layers.
        final_norm: The base model's last step, through which each exit goes.
        mlp: Each layer's MLP.
        mlp_inputs: The MLP's `nn.Linear`s into its neurons, as a tuple.
        mlp_output: Its `nn.Linear` out of them.
        scale_logits: What the head does after its linear map, as a module's function of `(logits, config)`.
        tiny: Config fields for the copy that is checked, most of whose checks run on 10 tokens or fewer.
    """

    layers: str
    final_norm: str
    mlp: str
    mlp_inputs: Sequence[str]
    mlp_output: str
    scale_logits: Callable[[torch.Tensor, PreTrainedConfig], torch.Tensor]
    tiny: dict[str, Any]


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


def find_layout(body: PreTrainedModel, hints: Mapping[str, Any] | None = None) -> Layout:
    """A user's model has `hints`, even if none, and its parts may then have any names."""
    told = hints or {}
    lists = {name: part for name, part in body.named_children() if isinstance(part, nn.ModuleList)}
    found = [name for name, part in lists.items() if len(part) == body.config.num_hidden_layers]
    found = [name for name in found if name == told.get("layers", name)]
    if len(found) != 1:
        raise Unfit(
            "its base model has no one list of layers",
            "Keep them in an nn.ModuleList of num_hidden_layers, and if there are several, name it in the hint layers.",
        )
    layers, spec = lists[found[0]], _find_mlp(lists[found[0]], body.config.hidden_size, hints)
    calls, last = watch(body, torch.randint(3, VOCABULARY, (2, 6)), tapered_probe=True)
    if any(layer not in calls or getattr(layer, spec.name) not in calls for layer in layers):
        raise Unfit("its layers or their MLPs are not called", "Call each as a module, and not by its forward.")
    passed = ((first(calls[layer][2]), calls[after][0]) for layer, after in itertools.pairwise(layers))
    if hints is not None and any(args and not torch.equal(state, args[0]) for state, args in passed):
        raise Unfit(
            "its state changes between layers", "Do all of a layer's work, and add the residual inside the layer."
        )
    called = {name: type(part).__name__.lower() for name, part in body.named_children() if part in calls}
    norms = (
        name
        for name, kind in called.items()
        if (name == told["final_norm"] if "final_norm" in told else "norm" in kind)
    )
    final = [name for name in norms if torch.equal(calls[getattr(body, name)][2].reshape(-1), last.reshape(-1))]
    if not final:
        raise Unfit(
            "it has no final norm for an exit to go through",
            "End the base model with one module, which may be an nn.Identity, and name it in the hint final_norm.",
        )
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


def _find_mlp(layers: nn.ModuleList, hidden: int, hints: Mapping[str, Any] | None) -> Mlp:
    told, parts = hints or {}, dict(layers[0].named_children())
    if told.get("mlp") not in (None, *parts):
        raise Unfit(f"its layers have no {told['mlp']}", f"Give the hint mlp one of: {', '.join(parts)}.")
    held = [n for n in parts if all(any(getattr(layer, n, nn.Identity()).children()) for layer in layers)]
    names = [name for name in held if re.search("mlp|feed_?forward|ffn|moe", name, re.I)]
    names = [n for n in names if hasattr(getattr(layers[-1], n), "experts")] or names
    if hints is not None and len(names) != 1:
        names = [name for name in names or held if _projections(parts[name], hidden)]
    if len(names := [name for name in held if name == told["mlp"]] if "mlp" in told else names) != 1:
        raise Unfit(
            "its layers do not each have one MLP module, so there is no width to taper",
            "Keep each layer's MLP in a module of its own, under one name, and give that as the hint mlp.",
        )
    spec = Mlp(name=names[0])
    for mlp in (getattr(layer, spec.name) for layer in layers):
        if hasattr(mlp, "experts"):
            shapes = {name: weight.shape for name, weight in mlp.experts.named_parameters()}
            if shapes.keys() != {"gate_up_proj", "down_proj"} or shapes["down_proj"][1] != hidden:
                raise Unfit("its experts are not stored as a gate_up_proj and a down_proj alone", "See Mixtral's.")
            continue
        inputs, output = _projections(mlp, hidden) or ((), "")
        inputs, output = tuple(told.get("mlp_inputs", inputs)), told.get("mlp_output", output)
        if not inputs or not all(isinstance(getattr(mlp, name, None), nn.Linear) for name in (*inputs, output)):
            raise Unfit(
                "its MLP is not linear maps into its neurons and one out of them",
                "Make those nn.Linear attributes of it, and name them in the hints mlp_inputs and mlp_output.",
            )
        spec = Mlp(inputs, output, spec.name)
    return spec


def _projections(mlp: nn.Module, hidden: int) -> tuple[tuple[str, ...], str] | None:
    linears = {name: part for name, part in mlp.named_children() if isinstance(part, nn.Linear)}
    outputs = [name for name, part in linears.items() if part.out_features == hidden != part.in_features]
    inputs = tuple(name for name, part in linears.items() if part.in_features == hidden != part.out_features)
    return (inputs, outputs[0]) if len(outputs) == 1 and inputs and len(inputs) + 1 == len(linears) else None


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
