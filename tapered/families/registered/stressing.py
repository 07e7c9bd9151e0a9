"""What the self-check cannot see in one small copy, in eval mode, on a few tokens. A user's model is tried in those."""

import contextlib
import copy
import warnings
from typing import cast

import torch
from transformers import PreTrainedModel

from ...aliases import Config
from ...modeling.registered_tapered import RegisteredFamily
from ..detecting.checks import HEAD_ADVICE, Unfit, checking, expect_equal, logits
from ..detecting.decoders import seeded
from ..detecting.miniature import VOCABULARY, random_model

_LENGTHS_AND_CUTS = ((260, 101), (60, 37))  # a prime cut falls inside a chunk of any usual size
_TRAINING_PASSES = 8


def check_beyond_the_tiny_copy(stock: PreTrainedModel, config: Config) -> None:
    """`stock` has passed the self-check, and `config` is its tapered twin's."""
    with checking("no token sees a later one in a long text", "Mask the token mixer within each chunk too."):
        _expect_causal_at_length(stock)
    with checking("its logits are those of its head at another hidden size", HEAD_ADVICE):
        _expect_head_at_another_size(stock, config)
    with checking("it trains", "Make its loss differentiable in training mode."):
        _expect_one_call_of_each_layer(copy.deepcopy(stock), config.family.layers)


def _expect_causal_at_length(stock: PreTrainedModel) -> None:
    for length, cut in _LENGTHS_AND_CUTS:
        ids = torch.randint(3, VOCABULARY, (2, length))
        ids[1, :cut] = ids[0, :cut]
        try:
            both = logits(stock, ids)[:, :cut]
        except (AssertionError, IndexError, RuntimeError, ValueError):  # it has fewer positions
            continue
        return expect_equal(both[0], both[1])


def _expect_head_at_another_size(stock: PreTrainedModel, config: Config) -> None:
    """A scale such as muP's is 1 at one size, which may be the tiny copy's."""
    larger, ids, found = copy.deepcopy(stock.config), torch.randint(3, VOCABULARY, (2, 7)), None
    larger.hidden_size *= 2
    with contextlib.suppress(Exception):  # other fields may tie it to its size
        model = random_model(type(stock), larger)
        found = logits(model, ids), model.get_output_embeddings()(model.base_model(input_ids=ids)[0])
    if found is not None:
        expect_equal(config.family.scale_logits(found[1], larger), found[0])


def _expect_one_call_of_each_layer(model: PreTrainedModel, name: str) -> None:
    layers, ids = list(getattr(model.base_model, name)), torch.randint(3, VOCABULARY, (2, 7))
    called: list[torch.nn.Module] = []
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: called.append(module))
    with torch.enable_grad():
        model.train().requires_grad_()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    with torch.no_grad():
        for _ in range(_TRAINING_PASSES - 1):
            model(input_ids=ids, use_cache=False)
    if called != layers * _TRAINING_PASSES:
        raise Unfit(
            "in training it does not call each layer exactly once",
            "Skip none, and in place of calling checkpoint, derive them from transformers' GradientCheckpointingLayer.",
        )


def warn_of_unlike_first_weights(stock: PreTrainedModel, config: Config) -> None:
    """Only training from scratch is affected, so this is no refusal."""
    family, wider = cast(RegisteredFamily, config.family), copy.deepcopy(config)
    wider.intermediate_size = [width + 8 for width in config.widths]
    with seeded():
        models = type(stock)(copy.deepcopy(stock.config)), family.tapered_class("ForCausalLM")(wider)
    mlps = [getattr(getattr(model.base_model, family.layers)[-1], family.mlp_name) for model in models]
    for name in (name for name in family.projections if hasattr(mlps[0], name)):
        own, resized = (getattr(mlp, name).weight.detach().std() for mlp in mlps)
        if not own / 1.3 <= resized <= own * 1.3:
            warnings.warn(
                f"{family.model_type}'s {family.mlp_name}.{name} starts with a deviation of {own:.2g}, and of "
                f"{resized:.2g} once resized, so a taper trained from scratch would not start as its control does. "
                "Set those weights in _init_weights, and not in __init__.",
                stacklevel=1,
            )
