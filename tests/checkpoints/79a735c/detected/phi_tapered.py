"""Phi with a width for each layer, DWA and exits."""

import transformers.models.phi.modeling_phi as stock
from transformers import GenerationMixin
from transformers.models.phi.configuration_phi import PhiConfig

from .capping_tapered import soft_cap
from .detected_tapered import DetectedConfigMixin, DetectedFamily, DetectedModelMixin
from .detected_tapered import OlderHeadMixin, OlderLayerMixin, OlderModelMixin, PlainCausalLM
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin


class TaperedPhiConfig(DetectedConfigMixin, PhiConfig):
    family = DetectedFamily(
        'phi', 'Phi', stock_body=stock.PhiModel, layers='layers',
        final_norm='final_layernorm', mlp_name='mlp', projections=('fc1', 'fc2'),
        scale_logits=lambda logits, config: logits,
    )

class PhiDecoderLayer(TaperedLayerMixin, stock.PhiDecoderLayer): ...
class TaperedPhiModel(DetectedModelMixin, stock.PhiModel): ...
class TaperedPhiForCausalLM(TaperedCausalLMMixin, stock.PhiForCausalLM, GenerationMixin): ...
class TaperedPhiForSequenceClassification(TaperedHeadMixin, stock.PhiForSequenceClassification): ...
class TaperedPhiForTokenClassification(TaperedHeadMixin, stock.PhiForTokenClassification): ...
