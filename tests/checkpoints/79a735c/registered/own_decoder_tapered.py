from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

pass
from .own_mixer_tapered import RunningMean


class LabConfig(PreTrainedConfig):
    model_type = "released_lab"

    def __init__(self, vocab_size=32, hidden_size=16, num_hidden_layers=3, intermediate_size=16, **kwargs):
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.intermediate_size = intermediate_size
        super().__init__(**kwargs)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, width = config.hidden_size, config.intermediate_size
        self.mixer = RunningMean(hidden)
        self.norm = nn.LayerNorm(hidden)
        self.mlp = nn.Sequential(nn.Linear(hidden, width), nn.GELU(), nn.Linear(width, hidden))

    def forward(self, x):
        x = x + self.mixer(x)
        return x + self.mlp(self.norm(x))


class LabModel(PreTrainedModel):
    config_class = LabConfig
    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size)
        self.post_init()

    def forward(self, input_ids, **kwargs):
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x)
        return BaseModelOutput(last_hidden_state=self.norm(x))


class LabForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LabConfig
    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__(config)
        self.model = LabModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, labels=None, **kwargs):
        logits = halve(self.lm_head(self.model(input_ids).last_hidden_state), self.config)
        loss = None if labels is None else nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)


def halve(logits, config):
    return logits / 2


pass
