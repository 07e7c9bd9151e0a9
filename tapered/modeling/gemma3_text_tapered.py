"""Gemma 3's text model with a width for each layer, DWA and exits."""

from transformers import Gemma3TextConfig, GenerationMixin
from transformers.models.gemma3 import modeling_gemma3 as stock

from .capping_tapered import soft_cap
from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedGemma3TextConfig(TaperedConfigMixin, Gemma3TextConfig):
    family = Family("gemma3_text", "Gemma3Text", layer_class=lambda *_: "Gemma3DecoderLayer", scale_logits=soft_cap)

class Gemma3DecoderLayer(TaperedLayerMixin, stock.Gemma3DecoderLayer): ...
class TaperedGemma3TextModel(TaperedModelMixin, stock.Gemma3TextModel): ...
class TaperedGemma3TextForCausalLM(TaperedCausalLMMixin, stock.Gemma3ForCausalLM, GenerationMixin): ...
class TaperedGemma3TextForSequenceClassification(TaperedHeadMixin, stock.Gemma3TextForSequenceClassification): ...
