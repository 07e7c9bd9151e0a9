"""Llama with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, LlamaConfig
from transformers.models.llama import modeling_llama as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedLlamaConfig(TaperedConfigMixin, LlamaConfig):
    family = Family("llama", "Llama")

class LlamaDecoderLayer(TaperedLayerMixin, stock.LlamaDecoderLayer): ...
class TaperedLlamaModel(TaperedModelMixin, stock.LlamaModel): ...
class TaperedLlamaForCausalLM(TaperedCausalLMMixin, stock.LlamaForCausalLM, GenerationMixin): ...
class TaperedLlamaForSequenceClassification(TaperedHeadMixin, stock.LlamaForSequenceClassification): ...
class TaperedLlamaForTokenClassification(TaperedHeadMixin, stock.LlamaForTokenClassification): ...
class TaperedLlamaForQuestionAnswering(TaperedHeadMixin, stock.LlamaForQuestionAnswering): ...
