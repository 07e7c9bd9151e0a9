"""Mistral with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, MistralConfig
from transformers.models.mistral import modeling_mistral as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedMistralConfig(TaperedConfigMixin, MistralConfig):
    family = Family("mistral", "Mistral")

class MistralDecoderLayer(TaperedLayerMixin, stock.MistralDecoderLayer): ...
class TaperedMistralModel(TaperedModelMixin, stock.MistralModel): ...
class TaperedMistralForCausalLM(TaperedCausalLMMixin, stock.MistralForCausalLM, GenerationMixin): ...
class TaperedMistralForSequenceClassification(TaperedHeadMixin, stock.MistralForSequenceClassification): ...
class TaperedMistralForTokenClassification(TaperedHeadMixin, stock.MistralForTokenClassification): ...
class TaperedMistralForQuestionAnswering(TaperedHeadMixin, stock.MistralForQuestionAnswering): ...
