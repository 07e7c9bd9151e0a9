"""Cohere with a width for each layer, DWA and exits."""

from transformers import CohereConfig, GenerationMixin
from transformers.models.cohere import modeling_cohere as stock

from .configuration_tapered import TaperedConfigMixin
from .family_tapered import Family, Mlp
from .heads_tapered import TaperedCausalLMMixin, TaperedSequenceClassificationMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


class TaperedCohereConfig(TaperedConfigMixin, CohereConfig):
    family = Family(
        "cohere", "Cohere", mlp=Mlp(norms=()), scale_logits=lambda logits, config: logits * config.logit_scale
    )


class CohereDecoderLayer(TaperedLayerMixin, stock.CohereDecoderLayer):
    pass


class TaperedCohereModel(TaperedModelMixin, stock.CohereModel):
    pass


class TaperedCohereForCausalLM(TaperedCausalLMMixin, stock.CohereForCausalLM, GenerationMixin):
    pass


class TaperedCohereForSequenceClassification(TaperedSequenceClassificationMixin, stock.CoherePreTrainedModel):
    pass
