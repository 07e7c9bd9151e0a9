"""From the config of an unlisted decoder to its family, checked."""

import contextlib
import copy
import json
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from ...errors import TaperedError
from ...modeling.configuration_tapered import Family
from ...progress import quiet
from ..lookup import DETECTED, as_family_config, register_family_classes, stock_causal_class
from ..stack import Stack
from .checks import SelfCheck, checking
from .layout import find_layout, head_scalings
from .miniature import miniature_fields, random_model
from .writing import decoder_source, imported

_passed: set[str] = set()


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Seeded and silent, whatever the caller is in the middle of."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        quiet(),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def trial(model_type: str) -> Iterator[None]:
    """Within it, an error gives only the reason."""
    try:
        with seeded(), checking("a tiny copy of it runs"):
            yield
    except TaperedError as error:
        if "is not supported" in str(error):  # of its text decoder, and already a whole message
            raise
        fix = "`tapered families` lists the supported ones."
        raise TaperedError(f"The model type {model_type!r} is not supported: {error}. {fix}") from error


def detected_family(config: PreTrainedConfig) -> Family:
    """Each new combination of a config's switches is checked, since they can change what the layers are."""
    with trial(config.model_type):
        fields = miniature_fields(config)
        if (key := json.dumps([config.model_type, fields], sort_keys=True, default=str)) not in _passed:
            _check(type(config), fields)
            _passed.add(key)
    return DETECTED[config.model_type]


def _check(config_class: Any, fields: dict[str, Any]) -> None:
    body, head = _stock_classes(config_class)
    # A scaling that is off in this config must still be right for the next.
    fields = fields | {name: 1.7 for name in head_scalings(head) if name in fields}
    config = config_class(**copy.deepcopy(fields))
    if (family := DETECTED.get(config_class.model_type)) is None:
        layout = find_layout(random_model(body, config))
        source = decoder_source(config_class, body, head, layout, hasattr(config, "max_position_embeddings"))
        with checking("its classes can be subclassed"):
            module = imported(config_class.model_type, source)
        family = getattr(module, f"Tapered{body.__name__.removesuffix('Model')}Config").family
        family.mlp = layout.mlp
        family.stack = Stack(family, lambda config: False)
    try:
        stock = random_model(stock_causal_class(family), config)
        with checking("its config takes a list of widths"):
            tapered = as_family_config(config, family)
        SelfCheck(stock, tapered).run()
    except BaseException:
        if family.model_type not in DETECTED:
            del sys.modules[family.module.__name__]
        raise
    DETECTED[family.model_type] = family
    register_family_classes(family)


def _stock_classes(config_class: Any) -> tuple[type, type | None]:
    head = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    if head is None:
        if (
            body := transformers.MODEL_MAPPING.get(config_class, None)
        ) is None or "text" not in config_class.model_type:
            raise TaperedError("it is no causal language model")
        return body, None
    if config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config_class, "is_encoder_decoder", False):
        raise TaperedError("it is an encoder, or half of a model that has one")
    return _body_of(head, config_class), head


def _body_of(head: type, config_class: Any) -> type:
    if (body := transformers.MODEL_MAPPING.get(config_class, None)) is None:
        body = getattr(sys.modules[head.__module__], head.__name__.replace("ForCausalLM", "Model"), None)
    if body is None or body.__module__ != head.__module__:
        raise TaperedError("its head has no base model of its own")
    return body
