"""Lab with a width for each layer, DWA and exits."""

from transformers import GenerationMixin

from . import own_decoder_tapered as stock_0
from .capping_tapered import soft_cap
from .detected_tapered import OlderHeadMixin, OlderLayerMixin, OlderModelMixin
from .heads_tapered import TaperedCausalLMMixin
from .modeling_tapered import TaperedLayerMixin
from .registered_tapered import ConfigDefaults, CountingMixin, RegisteredConfigMixin, RegisteredFamily
from .registered_tapered import RegisteredHeadMixin, RegisteredMixin, RegisteredModelMixin, StatesMixin

if False:  # transformers copies the files that are named in this form
    from .own_mixer_tapered import __name__
    from .own_decoder_tapered import __name__


class _Layer(OlderLayerMixin):
    returned = 0


class TaperedLabConfig(RegisteredConfigMixin, stock_0.LabConfig, ConfigDefaults):
    family = RegisteredFamily(
        'released_lab', 'Lab', stock_settings=stock_0.LabConfig, stock_body=stock_0.LabModel, stock_head=stock_0.LabForCausalLM,
        layers='layers', final_norm='norm', layer_mixin=_Layer,
        mlp_name='mlp', projections=('0', '2'), scale_logits=stock_0.halve,
        has_cache=False, code_hash='1017406d6033ce6d', requires=(), hints={'scale_logits': stock_0.halve},
    )


class Block(_Layer, stock_0.Block): ...


class TaperedLabModel(RegisteredMixin, RegisteredModelMixin, StatesMixin, OlderModelMixin, stock_0.LabModel):
    supports_gradient_checkpointing = False


class TaperedLabForCausalLM(
    RegisteredHeadMixin, TaperedCausalLMMixin, StatesMixin, CountingMixin, OlderHeadMixin, stock_0.LabForCausalLM, GenerationMixin
):
    supports_gradient_checkpointing = False
