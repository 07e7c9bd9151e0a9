"""A decoder whose token mixer is Titans' neural memory (Behrouz, Zhong and Mirrokni, arXiv 2501.00663).

This is the paper's memory alone, with no attention. It needs `pip install titans-pytorch`.
"""

from typing import Any

from titans_pytorch import NeuralMemory
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

import tapered


class TitansConfig(PreTrainedConfig):
    model_type = "titans"

    vocab_size: int = 4000
    hidden_size: int = 96
    intermediate_size: int = 256
    num_hidden_layers: int = 12
    memory_heads: int = 4
    memory_head_size: int = 16
    chunk_size: int = 8  # the memory learns once for this many tokens
    convolution_size: int = 4
    tie_word_embeddings: bool = True


class Mixer(nn.Module):
    """A short convolution, as in the paper, lets a token see those of its chunk that the memory has yet to learn."""

    def __init__(self, config: TitansConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.convolution = nn.Conv1d(size, size, config.convolution_size, groups=size, bias=False)
        self.memory = NeuralMemory(
            size,
            chunk_size=config.chunk_size,
            heads=config.memory_heads,
            dim_head=config.memory_head_size,
            default_step_transform_max_lr=0.1,
            default_model_kwargs={"depth": 2, "expansion_factor": 2},
        )
        # The heads' first weights are views of one tensor, which neither an optimiser nor a file can hold.
        for index, weight in enumerate(self.memory.memory_model_parameters):
            self.memory.memory_model_parameters[index] = nn.Parameter(weight.detach().contiguous().clone())
        self.memory.memory_model.requires_grad_(False)  # only its form is used

    def forward(self, state: Tensor) -> Tensor:
        recent = self.convolution(nn.functional.pad(state.mT, (self.convolution.kernel_size[0] - 1, 0))).mT
        return recent + self.memory(recent)[0]


class SwiGLU(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(size, width, bias=False), nn.Linear(size, width, bias=False)
        self.down = nn.Linear(width, size, bias=False)

    def forward(self, state: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(state)) * self.up(state))


class TitansLayer(nn.Module):
    def __init__(self, config: TitansConfig) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = nn.RMSNorm(config.hidden_size), Mixer(config)
        self.mlp_norm, self.mlp = nn.RMSNorm(config.hidden_size), SwiGLU(config.hidden_size, config.intermediate_size)

    def forward(self, state: Tensor, **kwargs: Any) -> Tensor:
        state = state + self.mixer(self.mixer_norm(state))
        return state + self.mlp(self.mlp_norm(state))


class TitansPreTrainedModel(PreTrainedModel):
    config_class = TitansConfig
    base_model_prefix = "model"


class TitansModel(TitansPreTrainedModel):
    """It reads padding as text, so pad on the right. With no cache, each new token reads the whole text again."""

    def __init__(self, config: TitansConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(TitansLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size)
        self.post_init()

    def forward(self, input_ids: Tensor, **kwargs: Any) -> BaseModelOutput:
        state = self.embed_tokens(input_ids)
        for layer in self.layers:
            state = layer(state, **kwargs)
        return BaseModelOutput(last_hidden_state=self.norm(state))


class TitansForCausalLM(TitansPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: TitansConfig) -> None:
        super().__init__(config)
        self.model, self.lm_head = TitansModel(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids: Tensor, labels: Tensor | None = None, **kwargs: Any) -> CausalLMOutput:
        logits = self.lm_head(self.model(input_ids, **kwargs).last_hidden_state)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutput(loss=loss, logits=logits)


# The check runs on a few tokens, so a short chunk lets it see the memory learn.
tapered.register_family(TitansConfig, TitansModel, TitansForCausalLM, tiny={"chunk_size": 2})
