"""Olmo2 with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, Olmo2Config
from transformers.models.olmo2 import modeling_olmo2 as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedOlmo2Config(TaperedConfigMixin, Olmo2Config):
    family = Family("olmo2", "Olmo2")

class Olmo2DecoderLayer(TaperedLayerMixin, stock.Olmo2DecoderLayer): ...
class TaperedOlmo2Model(TaperedModelMixin, stock.Olmo2Model): ...
class TaperedOlmo2ForCausalLM(TaperedCausalLMMixin, stock.Olmo2ForCausalLM, GenerationMixin): ...
class TaperedOlmo2ForSequenceClassification(TaperedHeadMixin, stock.Olmo2ForSequenceClassification): ...
