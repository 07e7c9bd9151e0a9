"""Llama with a gate on its attention: transformers' own layers and cache, around one new part."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.models.llama.modeling_llama import LlamaAttention


class GatedConfig(LlamaConfig):
    model_type = "gated"


class GatedAttention(LlamaAttention):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.gate = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states, *args, **kwargs):
        mixed, weights = super().forward(hidden_states, *args, **kwargs)
        return mixed * torch.sigmoid(self.gate(hidden_states)), weights


class GatedModel(LlamaModel):
    config_class = GatedConfig

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.layers):
            layer.self_attn = GatedAttention(config, index)
        self.post_init()


class GatedForCausalLM(LlamaForCausalLM):
    config_class = GatedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = GatedModel(config)
        self.post_init()


CLASSES = GatedConfig, GatedModel, GatedForCausalLM
