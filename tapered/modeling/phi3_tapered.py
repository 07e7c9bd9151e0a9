"""Phi3 with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, Phi3Config
from transformers.models.phi3 import modeling_phi3 as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedPhi3Config(TaperedConfigMixin, Phi3Config):
    family = Family("phi3", "Phi3")

class Phi3DecoderLayer(TaperedLayerMixin, stock.Phi3DecoderLayer): ...
class TaperedPhi3Model(TaperedModelMixin, stock.Phi3Model): ...
class TaperedPhi3ForCausalLM(TaperedCausalLMMixin, stock.Phi3ForCausalLM, GenerationMixin): ...
class TaperedPhi3ForSequenceClassification(TaperedHeadMixin, stock.Phi3ForSequenceClassification): ...
class TaperedPhi3ForTokenClassification(TaperedHeadMixin, stock.Phi3ForTokenClassification): ...
