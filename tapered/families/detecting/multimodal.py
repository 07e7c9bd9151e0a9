"""From the config of a multimodal model to its tapered classes, checked."""

import copy
import json
import sys
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from ...aliases import Config
from ...configuration.counting import count_parameters
from ...errors import TaperedError
from ..lookup import as_family_config, family_of, stock_causal_class, text_part
from .checks import check_multimodal, checking
from .decoders import trial
from .miniature import miniature_fields, random_model
from .writing import imported, module_name, multimodal_source

# The first that knows the model gives the class with its language-model head.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)
_passed: set[str] = set()


def _stock_classes(config_class: type) -> dict[str, Any]:
    mappings = {auto: getattr(transformers, auto)._model_mapping for auto in (*_AUTO_CLASSES, "AutoModel")}
    found = {auto: mapping[config_class] for auto, mapping in mappings.items() if config_class in mapping}
    head = next((model for auto, model in found.items() if auto != "AutoModel"), None)
    if head is None or not hasattr(head, "generate"):
        raise TaperedError("it writes no text")
    is_own = {
        auto: model is head or (auto == "AutoModel" and model.__module__ == head.__module__)
        for auto, model in found.items()
    }
    return {auto: model for auto, model in found.items() if is_own[auto]}


def head_class(config: PreTrainedConfig) -> Any:
    """The class with the language-model head, for a stock or tapered multimodal config."""
    return next(iter(_stock_classes(type(config)).values()))


def other_parameters(config: PreTrainedConfig, text: Config) -> int:
    """Those of the towers and the projector."""
    with torch.device("meta"):
        model = head_class(config)(copy.deepcopy(config))
    decoder = next(part for part in model.modules() if isinstance(part, text.family.stock_model()))
    return count_parameters(model) - count_parameters(torch.nn.ModuleList([decoder, model.get_output_embeddings()]))


def with_text(config: PreTrainedConfig, text: Config) -> PreTrainedConfig:
    """A tapered copy of a stock or tapered multimodal config, around the decoder `text`."""
    return _around(multimodal_class(config), config, text)


def _around(cls: Any, config: PreTrainedConfig, text: Config) -> PreTrainedConfig:
    text = copy.deepcopy(text)
    text.__dict__.pop("other_parameters", None)
    fields = {name: value for name, value in config.to_dict().items() if name not in ("model_type", "architectures")}
    return cls(**fields | {"text_config": text})


def multimodal_class(config: Any) -> Any:
    stock_class = getattr(config, "stock_class", type(config))
    with trial(stock_class.model_type):
        if getattr(config, "is_encoder_decoder", False):
            raise TaperedError("it has an encoder that its decoder attends to")
        classes, text = _stock_classes(stock_class), text_part(config)
        family = family_of(text.to_dict())
        # A model type names one class, and some wrappers take any decoder.
        is_usual = stock_class().text_config.model_type == family.model_type
        model_type = f"tapered_{stock_class.model_type}" + f"_with_{family.model_type}" * (not is_usual)
        if (module := sys.modules.get(module_name(model_type))) is None:
            with checking("its classes can be subclassed"):
                module = imported(
                    model_type, multimodal_source(stock_class, family.tapered_class("Config"), model_type, classes)
                )
        own = getattr(module, f"Tapered{stock_class.__name__}")
        fields = miniature_fields(text.to_stock() if hasattr(text, "widths") else text)
        if (key := json.dumps([model_type, fields], sort_keys=True, default=str)) not in _passed:
            tiny, head = family.stock_config()(**fields), next(iter(classes.values()))
            with checking("its config takes a tapered text_config"):
                around = _around(own, config, as_family_config(tiny, family))
            inner = random_model(stock_causal_class(family), tiny)
            check_multimodal(head, getattr(module, f"Tapered{head.__name__}"), inner, around)
            transformers.AutoConfig.register(model_type, own, exist_ok=True)
            for auto, model in classes.items():
                getattr(transformers, auto).register(own, getattr(module, f"Tapered{model.__name__}"), exist_ok=True)
            _passed.add(key)
    return own
