"""What transformers' own decoders all do, and a user's must be seen to do before it can be detected."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ...errors import TaperedError
from ..detecting.layout import Classes
from ..detecting.miniature import random_ids
from ..detecting.trials import Unfit, checking, expect_equal


class Traits(NamedTuple):
    """What a user's decoder may do either way."""

    has_cache: bool
    head_passes_keywords: bool


def check_kinds(classes: Classes) -> None:
    wanted = {"config_class": PreTrainedConfig, "model_class": PreTrainedModel, "causal_lm_class": PreTrainedModel}
    for given, (name, base) in zip(classes, wanted.items(), strict=True):
        if not isinstance(given, type) or not issubclass(given, base):
            raise TaperedError(f"{name} is {given!r:.60}. Give a class that derives from {base.__name__}.")


def check_classes(classes: Classes) -> None:
    for model in (classes.body, classes.head):
        name = model.__name__
        parameters = inspect.signature(model.forward).parameters.values()
        if model.config_class is not classes.config:
            raise Unfit(f"{name} names another config", f"Set config_class = {classes.config.__name__} on it.")
        if not any(parameter.name == "input_ids" for parameter in parameters):
            raise Unfit(f"{name}.forward takes no input_ids", "Give that name to its argument for the tokens.")
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            raise Unfit(
                f"{name}.forward takes no **kwargs",
                "Add them: Trainer and generate pass arguments that it need not use.",
            )
    if not issubclass(classes.head, GenerationMixin):
        raise Unfit(f"{classes.head.__name__} cannot generate", "Add transformers.GenerationMixin to its bases.")


def check_fields(config: PreTrainedConfig) -> None:
    for name in ("num_hidden_layers", "hidden_size", "vocab_size"):
        if not isinstance(getattr(config, name, None), int):
            raise Unfit(f"its config has no {name}", "Add that field, or map yours to it in attribute_map.")


def check_behaviour(model: PreTrainedModel, classes: Classes) -> Traits:
    """`model` is a tiny copy, with its head."""
    body = model.base_model
    ids = random_ids(tokens=6)
    if type(body) is not classes.body:
        raise Unfit(
            f"{classes.head.__name__} has no base model",
            f"Keep a {classes.body.__name__} in it, and set base_model_prefix to that attribute's name.",
        )
    for each in (body, model):
        if not hasattr(each, "all_tied_weights_keys"):  # which post_init sets
            raise Unfit(f"{type(each).__name__} is never set up", "Call self.post_init() last in its __init__.")
    with checking("it names its embeddings", "Call them embed_tokens, or define get_input_embeddings on both models."):
        assert all(isinstance(each.get_input_embeddings(), nn.Module) for each in (body, model))
    if model.get_output_embeddings() is None:
        raise Unfit("it does not name its head", "Call that lm_head, or define get_output_embeddings.")
    states = body(input_ids=ids, use_cache=True)
    if not isinstance(states, ModelOutput) or "last_hidden_state" not in states:
        raise Unfit("its base model gives no last_hidden_state", "Return a BaseModelOutput from it.")
    caches = [states[name] for name in states if name in ("past_key_values", "cache")]
    if not all(isinstance(cache, Cache) for cache in caches):
        raise Unfit("its cache is not a transformers Cache", "Use one, such as DynamicCache, or return none.")
    reached: list[dict[str, Any]] = []
    with body.register_forward_pre_hook(lambda _, args, kwargs: reached.append(kwargs), with_kwargs=True):
        outputs = model(input_ids=ids, use_cache=False, tapered_probe=True)
    if not isinstance(outputs, ModelOutput) or "logits" not in outputs:
        raise Unfit("its head gives no logits", "Return a CausalLMOutput from it.")
    if not reached:
        raise Unfit("its head does not call its base model", "Call that as a module, and not its forward or layers.")
    _check_loss(model, ids)
    return Traits(bool(caches), "tapered_probe" in reached[0])


def _check_loss(model: PreTrainedModel, ids: torch.Tensor) -> None:
    """By the difference between two sets of labels, so that a term such as a router's is allowed."""
    advice = "Given labels, return loss=self.loss_function(logits, labels, vocab_size, **kwargs), which shifts them."
    with checking("its loss is the mean cross-entropy of the next tokens", advice):
        rest = []
        for labels in (ids, ids.flip(1).masked_fill(torch.arange(ids.shape[1]) == 2, -100)):
            outputs = model(input_ids=ids, labels=labels, use_cache=False)
            rest.append(outputs.loss - nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:]))
        expect_equal(rest[0] + outputs.loss, rest[1] + outputs.loss)
