"""From the config of a multimodal model to its tapered classes, checked."""

import copy
import json
import sys
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from ... import global_effects
from ...aliases import Config
from ...errors import TaperedError
from ...modeling.family_tapered import Family
from ...modeling.multimodal_tapered import MultimodalConfigMixin, MultimodalMixin
from ..configs import as_family_config, as_stock, stock_causal_class, text_part
from ..packaging import import_beside_listed, module_name
from ..writing import ModuleText, call
from .checks import holding
from .decoders import decoder_family
from .miniature import miniature_fields, random_ids, random_model
from .trials import checking, expect_equal, logits, trial

# The first that knows the model gives the class with its language-model head.
_AUTO_CLASSES_WITH_HEAD = (
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)
_passed: set[str] = set()


def head_class(config: PreTrainedConfig) -> Any:
    """The class with the language-model head, for a stock or tapered multimodal config."""
    return next(iter(_models_by_auto_class(type(config)).values()))


def _models_by_auto_class(config_class: type) -> dict[str, Any]:
    """The model with the head, under each Auto class that gives it, and last its base model."""
    found: dict[str, Any] = {}
    head = None
    for auto_class in _AUTO_CLASSES_WITH_HEAD:
        model = getattr(transformers, auto_class)._model_mapping.get(config_class, None)
        head = head or model
        if model is not None and model is head:
            found[auto_class] = model
    if head is None or not hasattr(head, "generate"):
        raise TaperedError("it writes no text")
    body = transformers.MODEL_MAPPING.get(config_class, None)
    if body is not None and body.__module__ == head.__module__:
        found["AutoModel"] = body
    return found


def other_parameters(config: PreTrainedConfig, text: Config) -> int:
    """The parameters of the towers and the projector."""
    with torch.device("meta"):
        model = head_class(config)(copy.deepcopy(config))
    decoder = next(part for part in model.modules() if isinstance(part, text.family.stock_model()))
    of_text = {*decoder.parameters(), *model.get_output_embeddings().parameters()}
    return sum(parameter.numel() for parameter in model.parameters() if parameter not in of_text)


def with_text(config: PreTrainedConfig, text: Config) -> PreTrainedConfig:
    """A tapered copy of a stock or tapered multimodal config, around the decoder `text`."""
    return _config_around(multimodal_class(config), config, text)


def _config_around(tapered_class: Any, config: PreTrainedConfig, text: Config) -> PreTrainedConfig:
    fields = {name: value for name, value in config.to_dict().items() if name not in ("model_type", "architectures")}
    fields["text_config"] = copy.deepcopy(text)
    vars(fields["text_config"]).pop("other_parameters", None)
    return tapered_class(**fields)


def multimodal_class(config: Any) -> Any:
    """The tapered config class for a stock or tapered multimodal config."""
    stock_class = getattr(config, "stock_class", type(config))
    with trial(stock_class.model_type):
        if getattr(config, "is_encoder_decoder", False):
            raise TaperedError("it has an encoder that its decoder attends to")
        models = _models_by_auto_class(stock_class)
        text = text_part(config)
        family = decoder_family(text.to_dict())
        module = _module_for(stock_class, family, models)
        tapered_class = getattr(module, f"Tapered{stock_class.__name__}")

        fields = miniature_fields(as_stock(text))
        key = json.dumps([tapered_class.model_type, fields], sort_keys=True, default=str)
        if key not in _passed:
            tiny = family.stock_config()(**fields)
            with checking("its config takes a tapered text_config"):
                around = _config_around(tapered_class, config, as_family_config(tiny, family))
            head = next(iter(models.values()))
            decoder = random_model(stock_causal_class(family), tiny)
            _check(head, getattr(module, f"Tapered{head.__name__}"), decoder, around)
            global_effects.register_model_type(tapered_class)
            for auto_class, model in models.items():
                global_effects.register_model(auto_class, tapered_class, getattr(module, f"Tapered{model.__name__}"))
            _passed.add(key)
    return tapered_class


def _module_for(stock_class: Any, family: Family, models: dict[str, Any]) -> ModuleType:
    model_type = f"tapered_{stock_class.model_type}"
    # A model type names one class, and some wrappers take any decoder.
    if stock_class().text_config.model_type != family.model_type:
        model_type += f"_with_{family.model_type}"
    if module_name(model_type) in sys.modules:
        return sys.modules[module_name(model_type)]

    config_name = f"Tapered{stock_class.__name__}"
    auto_classes = {"AutoConfig": repr(config_name)}
    auto_classes |= {auto_class: repr(f"Tapered{model.__name__}") for auto_class, model in models.items()}
    text = ModuleText(f"{stock_class.__name__.removesuffix('Config')} around a tapered text decoder.")
    config_body = [
        f"model_type = {model_type!r}",
        f"text_class = {text.name(family.tapered_class('Config'))}",
        f"stock_class = {text.name(stock_class)}",
        f"auto_classes = {call('dict', auto_classes)}",
    ]
    text.add_class(config_name, [MultimodalConfigMixin, stock_class], config_body)
    for model in dict.fromkeys(models.values()):
        bases = [MultimodalMixin, model]
        if hasattr(model, "generate"):
            bases.append(GenerationMixin)
        text.add_class(f"Tapered{model.__name__}", bases, [f"config_class = {config_name}"])
    with checking("its classes can be subclassed"):
        return import_beside_listed(model_type, str(text))


def _check(stock_class: Any, tapered_class: Any, decoder: PreTrainedModel, config: PreTrainedConfig) -> None:
    """`decoder` is a tiny stock copy of the text decoder, with a head."""
    ids = random_ids()
    with checking("on text it equals its decoder alone"):
        expect_equal(logits(_model_around(stock_class, config.to_stock(), decoder), ids), logits(decoder, ids))
    with checking("DWA and an exit reach its decoder"):
        tapered = holding(decoder, config.text_config, dwa_dilation=1, dwa_period=1, depth_sampler=[1])
        whole = _model_around(tapered_class, config, tapered)
        depth = config.text_config.num_hidden_layers - 1
        expect_equal(logits(whole, ids, exit_depth=depth), logits(tapered, ids, exit_depth=depth))
    with checking("it has the telescopic loss"):
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
        expect_equal(whole.train()(**inputs).loss, tapered.train()(**inputs).loss)


def _model_around(model_class: Any, config: PreTrainedConfig, decoder: PreTrainedModel) -> PreTrainedModel:
    """The towers get no real weights, as text does not pass through them."""
    with torch.device("meta"):
        model = model_class(config).eval()
    for module in model.modules():  # or the model would say that its device is meta
        for name, _ in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(1)))
    path = next(name for name, part in model.named_modules() if type(part) is type(decoder.base_model))
    model.set_submodule(path, decoder.base_model)
    model.set_output_embeddings(decoder.get_output_embeddings())
    return model
