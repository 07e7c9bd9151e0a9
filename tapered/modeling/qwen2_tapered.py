"""Qwen2 with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, Qwen2Config
from transformers.models.qwen2 import modeling_qwen2 as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedQwen2Config(TaperedConfigMixin, Qwen2Config):
    family = Family("qwen2", "Qwen2")

class Qwen2DecoderLayer(TaperedLayerMixin, stock.Qwen2DecoderLayer): ...
class TaperedQwen2Model(TaperedModelMixin, stock.Qwen2Model): ...
class TaperedQwen2ForCausalLM(TaperedCausalLMMixin, stock.Qwen2ForCausalLM, GenerationMixin): ...
class TaperedQwen2ForSequenceClassification(TaperedHeadMixin, stock.Qwen2ForSequenceClassification): ...
class TaperedQwen2ForTokenClassification(TaperedHeadMixin, stock.Qwen2ForTokenClassification): ...
class TaperedQwen2ForQuestionAnswering(TaperedHeadMixin, stock.Qwen2ForQuestionAnswering): ...
