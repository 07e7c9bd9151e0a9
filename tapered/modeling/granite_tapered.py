"""Granite with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, GraniteConfig
from transformers.models.granite import modeling_granite as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedSequenceClassificationMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedGraniteConfig(TaperedConfigMixin, GraniteConfig):
    family = Family("granite", "Granite", scale_logits=lambda logits, config: logits / config.logits_scaling)

    @property
    def logit_scale(self) -> float:  # vLLM applies the head itself, and scales by this
        return 1 / self.logits_scaling

class GraniteDecoderLayer(TaperedLayerMixin, stock.GraniteDecoderLayer): ...
class TaperedGraniteModel(TaperedModelMixin, stock.GraniteModel): ...
class TaperedGraniteForCausalLM(TaperedCausalLMMixin, stock.GraniteForCausalLM, GenerationMixin): ...
class TaperedGraniteForSequenceClassification(TaperedSequenceClassificationMixin, stock.GranitePreTrainedModel): ...
