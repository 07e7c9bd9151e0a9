"""Cohere with a width for each layer, DWA and exits."""

from transformers import CohereConfig, GenerationMixin
from transformers.models.cohere import modeling_cohere as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedSequenceClassificationMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedCohereConfig(TaperedConfigMixin, CohereConfig):
    family = Family("cohere", "Cohere", scale_logits=lambda logits, config: logits * config.logit_scale)

class CohereDecoderLayer(TaperedLayerMixin, stock.CohereDecoderLayer): ...
class TaperedCohereModel(TaperedModelMixin, stock.CohereModel): ...
class TaperedCohereForCausalLM(TaperedCausalLMMixin, stock.CohereForCausalLM, GenerationMixin): ...
class TaperedCohereForSequenceClassification(TaperedSequenceClassificationMixin, stock.CoherePreTrainedModel): ...
