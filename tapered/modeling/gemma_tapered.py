"""Gemma with a width for each layer, DWA and exits."""

from transformers import GemmaConfig, GenerationMixin
from transformers.models.gemma import modeling_gemma as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedGemmaConfig(TaperedConfigMixin, GemmaConfig):
    family = Family("gemma", "Gemma")

class GemmaDecoderLayer(TaperedLayerMixin, stock.GemmaDecoderLayer): ...
class TaperedGemmaModel(TaperedModelMixin, stock.GemmaModel): ...
class TaperedGemmaForCausalLM(TaperedCausalLMMixin, stock.GemmaForCausalLM, GenerationMixin): ...
class TaperedGemmaForSequenceClassification(TaperedHeadMixin, stock.GemmaForSequenceClassification): ...
class TaperedGemmaForTokenClassification(TaperedHeadMixin, stock.GemmaForTokenClassification): ...
