"""Llava around a tapered text decoder."""

import transformers.models.llava.modeling_llava as stock
from transformers import GenerationMixin
from transformers.models.llava.configuration_llava import LlavaConfig

from .multimodal_tapered import MultimodalConfigMixin, MultimodalMixin
from .llama_tapered import TaperedLlamaConfig


class TaperedLlavaConfig(MultimodalConfigMixin, LlavaConfig):
    model_type = 'tapered_llava'
    text_class, stock_class = TaperedLlamaConfig, LlavaConfig
    own_classes = {'AutoConfig': 'TaperedLlavaConfig', 'AutoModelForImageTextToText': 'TaperedLlavaForConditionalGeneration', 'AutoModelForMultimodalLM': 'TaperedLlavaForConditionalGeneration', 'AutoModel': 'TaperedLlavaModel'}

class TaperedLlavaForConditionalGeneration(MultimodalMixin, stock.LlavaForConditionalGeneration, GenerationMixin):
    config_class = TaperedLlavaConfig

class TaperedLlavaModel(MultimodalMixin, stock.LlavaModel):
    config_class = TaperedLlavaConfig

