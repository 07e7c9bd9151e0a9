"""Granite with a shape for each layer, DWA and exits."""

from transformers import GenerationMixin, GraniteConfig
from transformers.models.granite import modeling_granite as stock

from .configuration_tapered import TaperedConfigMixin
from .family_tapered import Attention, Family
from .heads_tapered import TaperedCausalLMMixin, TaperedSequenceClassificationMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


class TaperedGraniteConfig(TaperedConfigMixin, GraniteConfig):
    family = Family(
        "granite", "Granite", attention=Attention(), scale_logits=lambda logits, config: logits / config.logits_scaling
    )

    @property
    def logit_scale(self) -> float:
        """vLLM applies the head itself, and scales the logits by this."""
        return 1 / self.logits_scaling


class GraniteDecoderLayer(TaperedLayerMixin, stock.GraniteDecoderLayer):
    pass


class TaperedGraniteModel(TaperedModelMixin, stock.GraniteModel):
    pass


class TaperedGraniteForCausalLM(TaperedCausalLMMixin, stock.GraniteForCausalLM, GenerationMixin):
    pass


class TaperedGraniteForSequenceClassification(TaperedSequenceClassificationMixin, stock.GranitePreTrainedModel):
    pass
