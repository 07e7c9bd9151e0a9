"""Olmo3 with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, Olmo3Config
from transformers.models.olmo3 import modeling_olmo3 as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedOlmo3Config(TaperedConfigMixin, Olmo3Config):
    family = Family("olmo3", "Olmo3")

class Olmo3DecoderLayer(TaperedLayerMixin, stock.Olmo3DecoderLayer): ...
class TaperedOlmo3Model(TaperedModelMixin, stock.Olmo3Model): ...
class TaperedOlmo3ForCausalLM(TaperedCausalLMMixin, stock.Olmo3ForCausalLM, GenerationMixin): ...
class TaperedOlmo3ForSequenceClassification(TaperedHeadMixin, stock.Olmo3ForSequenceClassification): ...
