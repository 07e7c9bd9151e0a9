"""Mixtral with a width for each layer, DWA and exits."""

import transformers.models.mixtral.modeling_mixtral as stock
from transformers import GenerationMixin
from transformers.models.mixtral.configuration_mixtral import MixtralConfig

from .capping_tapered import soft_cap
from .detected_tapered import DetectedConfigMixin, DetectedFamily, DetectedModelMixin
from .detected_tapered import OlderHeadMixin, OlderLayerMixin, OlderModelMixin, PlainCausalLM
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin


class TaperedMixtralConfig(DetectedConfigMixin, MixtralConfig):
    family = DetectedFamily(
        'mixtral', 'Mixtral', stock_body=stock.MixtralModel, layers='layers',
        final_norm='norm', mlp_name='mlp', projections=('gate_proj', 'up_proj', 'down_proj'),
        scale_logits=lambda logits, config: logits,
    )

class MixtralDecoderLayer(TaperedLayerMixin, stock.MixtralDecoderLayer): ...
class TaperedMixtralModel(DetectedModelMixin, stock.MixtralModel): ...
class TaperedMixtralForCausalLM(TaperedCausalLMMixin, stock.MixtralForCausalLM, GenerationMixin): ...
class TaperedMixtralForSequenceClassification(TaperedHeadMixin, stock.MixtralForSequenceClassification): ...
class TaperedMixtralForTokenClassification(TaperedHeadMixin, stock.MixtralForTokenClassification): ...
class TaperedMixtralForQuestionAnswering(TaperedHeadMixin, stock.MixtralForQuestionAnswering): ...
