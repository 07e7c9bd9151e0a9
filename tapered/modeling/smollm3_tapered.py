"""SmolLM3 with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, SmolLM3Config
from transformers.models.smollm3 import modeling_smollm3 as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedSmolLM3Config(TaperedConfigMixin, SmolLM3Config):
    family = Family("smollm3", "SmolLM3")

class SmolLM3DecoderLayer(TaperedLayerMixin, stock.SmolLM3DecoderLayer): ...
class TaperedSmolLM3Model(TaperedModelMixin, stock.SmolLM3Model): ...
class TaperedSmolLM3ForCausalLM(TaperedCausalLMMixin, stock.SmolLM3ForCausalLM, GenerationMixin): ...
class TaperedSmolLM3ForSequenceClassification(TaperedHeadMixin, stock.SmolLM3ForSequenceClassification): ...
class TaperedSmolLM3ForTokenClassification(TaperedHeadMixin, stock.SmolLM3ForTokenClassification): ...
class TaperedSmolLM3ForQuestionAnswering(TaperedHeadMixin, stock.SmolLM3ForQuestionAnswering): ...
