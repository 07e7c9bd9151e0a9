"""In nanoGPT's manner: its own names, an `__init__` by hand, no cache, and no keyword passed on."""

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from . import parts


class PlainConfig(PreTrainedConfig):
    model_type = "plain"
    attribute_map = {"hidden_size": "dim", "num_hidden_layers": "depth", "intermediate_size": "inner"}  # noqa: RUF012

    def __init__(self, vocab_size=512, dim=32, depth=4, inner=64, **kwargs):
        self.vocab_size, self.dim, self.depth, self.inner = vocab_size, dim, depth, inner
        self.residual_scale = depth**-0.5
        super().__init__(**kwargs)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.ln1, self.ln2, self.scale = nn.LayerNorm(config.dim), nn.LayerNorm(config.dim), config.residual_scale
        self.mix = parts.RunningMean(config.dim)
        self.ff = nn.Sequential(nn.Linear(config.dim, config.inner), nn.GELU(), nn.Linear(config.inner, config.dim))

    def forward(self, x):
        x = x + self.scale * self.mix(self.ln1(x))
        return x + self.ff(self.ln2(x))


class Base(PreTrainedModel):
    config_class = PlainConfig
    base_model_prefix = "trunk"

    def _init_weights(self, module):
        if isinstance(module, nn.Embedding):
            module.weight.data.normal_(std=0.5)  # in place, where transformers cannot guard a loaded weight


class PlainModel(Base):
    def __init__(self, config):
        super().__init__(config)
        self.wte, self.ln_f = nn.Embedding(config.vocab_size, config.dim), nn.LayerNorm(config.dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.post_init()

    def get_input_embeddings(self):
        return self.wte

    def forward(self, input_ids, **kwargs):
        x = self.wte(input_ids)
        for block in self.blocks:
            x = block(x)
        return BaseModelOutput(last_hidden_state=self.ln_f(x))


class PlainForCausalLM(Base, GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.trunk, self.lm_head = PlainModel(config), nn.Linear(config.dim, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.trunk.wte

    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.lm_head(self.trunk(input_ids).last_hidden_state)
        loss = None if labels is None else nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)


CLASSES = PlainConfig, PlainModel, PlainForCausalLM
