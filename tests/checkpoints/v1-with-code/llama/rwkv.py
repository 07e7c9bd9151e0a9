"""RWKV's stock classes, made to follow the other families' pattern.

The stock ones drop keyword arguments on the way to a block. Outside training they also halve the state every few
blocks, by dividing their own weights in place, which would put DWA's sources on different scales. Here the state keeps
its scale and is divided only on its way into each norm, which gives the same bits. That loses the guard against
float16 overflow that halving was for: use bfloat16 or float32.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.models.rwkv import modeling_rwkv as stock

from .errors import TaperedError

_UNUSED = -1e30  # where the running maximum in a layer's state starts


def _norm(norm: nn.LayerNorm, hidden: torch.Tensor, config: Any, depth: int) -> torch.Tensor:
    halvings = 0 if norm.training or config.rescale_every <= 0 else depth // config.rescale_every
    return norm(hidden / 2**halvings if halvings else hidden)


def unscaled_weights(model: Any) -> dict[str, torch.Tensor]:
    """The true values of the weights that a stock causal model has divided in place."""
    every = model.config.rescale_every
    if not model.rwkv.layers_are_rescaled or every <= 0:
        return {}
    return {
        f"rwkv.blocks.{index}.{name}": block.get_parameter(name).detach() * 2 ** (index // every)
        for index, block in enumerate(model.rwkv.blocks)
        for name in ("attention.output.weight", "feed_forward.value.weight")
    }


def _doubled(hidden: torch.Tensor) -> torch.Tensor:
    """The stock shortcut for a single token mixes up the rows of a batch. Given twice, a token takes the usual path."""
    return hidden.expand(-1, 2, -1) if hidden.shape[1] == 1 and len(hidden) > 1 else hidden


class RwkvSelfAttention(stock.RwkvSelfAttention):
    def extract_key_value(self, hidden: torch.Tensor, state: Any = None) -> tuple[Any, ...]:
        *projections, state = super().extract_key_value(_doubled(hidden), state)
        return *(projection[:, : hidden.shape[1]] for projection in projections), state


class RwkvFeedForward(stock.RwkvFeedForward):
    def forward(self, hidden: torch.Tensor, state: Any = None) -> torch.Tensor:
        return super().forward(_doubled(hidden), state)[0][:, : hidden.shape[1]]


class RwkvBlock(stock.RwkvBlock):
    def __init__(self, config: Any, layer_id: int) -> None:
        super().__init__(config, layer_id)
        self.attention, self.feed_forward = RwkvSelfAttention(config, layer_id), RwkvFeedForward(config, layer_id)

    def forward(self, hidden: torch.Tensor, state: Any = None, attentions: Any = None) -> torch.Tensor:
        if self.layer_id == 0:
            hidden = self.pre_ln(hidden)
        normed = _norm(self.ln1, hidden, self.config, self.layer_id)
        mixed, _ = self.attention(normed, state=state, use_cache=state is not None)  # both mixers write to `state`
        if attentions is not None:
            attentions.append(mixed)
        hidden = hidden + mixed
        return hidden + self.feed_forward(_norm(self.ln2, hidden, self.config, self.layer_id), state=state)


@dataclass
class RwkvOutput(stock.RwkvOutput):
    cache = past_key_values = None  # the classifier reads them


class RwkvModel(stock.RwkvModel):
    def normalize_at(self, state: torch.Tensor, depth: int) -> torch.Tensor:
        return _norm(self.ln_out, state, self.config, depth)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        inputs_embeds: torch.Tensor | None = None,
        state: list[torch.Tensor] | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> RwkvOutput:
        config, depth_pass = self.config, kwargs["depth_pass"]
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds.")
        if attention_mask is not None and not attention_mask[:, 0].all():
            warnings.warn("RWKV reads left padding as text. Pad on the right, or batch equal lengths.", stacklevel=1)
        hidden = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        use_cache = config.use_cache and not self.training if use_cache is None else use_cache
        if state is not None and state[4][0, 0, 0] > _UNUSED >= state[4][0, 0, depth_pass.exit_depth - 1]:
            raise TaperedError("This state was filled at a shallower exit. Keep one depth for a sequence.")
        if state is None and use_cache and not (self.training and self.is_gradient_checkpointing):
            shape = (len(hidden), config.hidden_size, len(self.blocks))
            state = [hidden.new_zeros(shape, dtype=hidden.dtype if i <= 1 else torch.float32) for i in range(5)]
            state[4] += _UNUSED

        wants_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        wants_attentions = config.output_attentions if output_attentions is None else output_attentions
        states, attentions = [], [] if wants_attentions else None  # type: ignore[var-annotated]
        for block in self.blocks[: depth_pass.exit_depth]:
            states += [hidden] if wants_states else []
            hidden = block(hidden, state, attentions, depth_pass=depth_pass)
        hidden = self.normalize_at(hidden, depth_pass.exit_depth)
        return RwkvOutput(hidden, state, (*states, hidden) if wants_states else None, attentions and tuple(attentions))


class RwkvForCausalLM(stock.RwkvForCausalLM):
    def _reorder_cache(self, state: list[torch.Tensor], beams: torch.Tensor) -> list[torch.Tensor]:
        return [part[beams] for part in state]

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        inputs_embeds: torch.Tensor | None = None,
        state: list[torch.Tensor] | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        **kwargs: Any,
    ) -> stock.RwkvCausalLMOutput:
        wanted = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        wanted = {name: value for name, value in wanted.items() if value is not None}
        outputs = self.rwkv(input_ids, attention_mask, inputs_embeds, state, use_cache, **wanted, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.head(outputs.last_hidden_state[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return stock.RwkvCausalLMOutput(loss, logits, outputs.state, outputs.hidden_states, outputs.attentions)
