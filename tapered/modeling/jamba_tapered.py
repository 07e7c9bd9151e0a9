"""Jamba, with one expert, with a width for each layer, DWA and exits."""

from transformers import GenerationMixin, JambaConfig
from transformers.models.jamba import modeling_jamba as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedJambaConfig(TaperedConfigMixin, JambaConfig):
    family = Family(
        "jamba", "Jamba", final_norm="final_layernorm",
        layer_class=lambda config, index: f"Jamba{config.layers_block_type[index].title()}DecoderLayer",
    )

class JambaAttentionDecoderLayer(TaperedLayerMixin, stock.JambaAttentionDecoderLayer): ...
class JambaMambaDecoderLayer(TaperedLayerMixin, stock.JambaMambaDecoderLayer): ...
class TaperedJambaModel(TaperedModelMixin, stock.JambaModel): ...
class TaperedJambaForCausalLM(TaperedCausalLMMixin, stock.JambaForCausalLM, GenerationMixin): ...
class TaperedJambaForSequenceClassification(TaperedHeadMixin, stock.JambaForSequenceClassification): ...
