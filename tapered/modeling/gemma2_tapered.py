"""Gemma 2 with a width for each layer, DWA and exits."""

from transformers import Gemma2Config, GenerationMixin
from transformers.models.gemma2 import modeling_gemma2 as stock

from .capping_tapered import soft_cap
from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedGemma2Config(TaperedConfigMixin, Gemma2Config):
    family = Family("gemma2", "Gemma2", scale_logits=soft_cap)

class Gemma2DecoderLayer(TaperedLayerMixin, stock.Gemma2DecoderLayer): ...
class TaperedGemma2Model(TaperedModelMixin, stock.Gemma2Model): ...
class TaperedGemma2ForCausalLM(TaperedCausalLMMixin, stock.Gemma2ForCausalLM, GenerationMixin): ...
class TaperedGemma2ForSequenceClassification(TaperedHeadMixin, stock.Gemma2ForSequenceClassification): ...
class TaperedGemma2ForTokenClassification(TaperedHeadMixin, stock.Gemma2ForTokenClassification): ...
