"""Qwen3 with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedQwen3Config(TaperedConfigMixin, Qwen3Config):
    family = Family("qwen3", "Qwen3")

class Qwen3DecoderLayer(TaperedLayerMixin, stock.Qwen3DecoderLayer): ...
class TaperedQwen3Model(TaperedModelMixin, stock.Qwen3Model): ...
class TaperedQwen3ForCausalLM(TaperedCausalLMMixin, stock.Qwen3ForCausalLM, GenerationMixin): ...
class TaperedQwen3ForSequenceClassification(TaperedHeadMixin, stock.Qwen3ForSequenceClassification): ...
class TaperedQwen3ForTokenClassification(TaperedHeadMixin, stock.Qwen3ForTokenClassification): ...
class TaperedQwen3ForQuestionAnswering(TaperedHeadMixin, stock.Qwen3ForQuestionAnswering): ...
