"""Starcoder2 with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, Starcoder2Config
from transformers.models.starcoder2 import modeling_starcoder2 as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedStarcoder2Config(TaperedConfigMixin, Starcoder2Config):
    family = Family("starcoder2", "Starcoder2")

class Starcoder2DecoderLayer(TaperedLayerMixin, stock.Starcoder2DecoderLayer): ...
class TaperedStarcoder2Model(TaperedModelMixin, stock.Starcoder2Model): ...
class TaperedStarcoder2ForCausalLM(TaperedCausalLMMixin, stock.Starcoder2ForCausalLM, GenerationMixin): ...
class TaperedStarcoder2ForSequenceClassification(TaperedHeadMixin, stock.Starcoder2ForSequenceClassification): ...
class TaperedStarcoder2ForTokenClassification(TaperedHeadMixin, stock.Starcoder2ForTokenClassification): ...
