"""RWKV with a width for each layer, DWA and exits. The stock model drops keyword arguments on the way to a block, and
outside training halves its state every few blocks, which would put DWA's sources on different scales. Here the state is
divided only on its way into each norm: the same bits, but float16 may overflow. Use bfloat16 or float32."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, RwkvConfig
from transformers.models.rwkv import modeling_rwkv as stock

from .configuration_tapered import Family, TaperedConfigMixin, TaperedError
from .heads_tapered import TaperedCausalLMMixin, TaperedSequenceClassificationMixin, kept_states
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin

# fmt: off
_UNUSED = -1e30  # where the running maximum in a layer's state starts

class TaperedRwkvConfig(TaperedConfigMixin, RwkvConfig):
    family = Family("rwkv", "Rwkv", layers="blocks", final_norm="ln_out", layer_class=lambda *_: "RwkvBlock")

def _norm(norm: nn.Module, hidden: Tensor, config: RwkvConfig, depth: int) -> Tensor:
    halvings = 0 if norm.training or config.rescale_every <= 0 else depth // config.rescale_every
    return norm(hidden / 2**halvings if halvings else hidden)

def _doubled(hidden: Tensor) -> Tensor:
    """The stock shortcut for a single token mixes up the rows of a batch. Given twice, a token takes the usual path."""
    return hidden.expand(-1, 2, -1) if hidden.shape[1] == 1 and len(hidden) > 1 else hidden

class RwkvSelfAttention(stock.RwkvSelfAttention):
    def extract_key_value(self, hidden: Tensor, state: list[Tensor] | None = None) -> tuple[Any, ...]:
        *projections, state = super().extract_key_value(_doubled(hidden), state)
        return *(projection[:, : hidden.shape[1]] for projection in projections), state

class RwkvFeedForward(stock.RwkvFeedForward):
    def forward(self, hidden: Tensor, state: list[Tensor] | None = None) -> Tensor:
        return super().forward(_doubled(hidden), state)[0][:, : hidden.shape[1]]

class RwkvBlock(TaperedLayerMixin, stock.RwkvBlock):
    def __init__(self, config: RwkvConfig, layer_id: int) -> None:
        super().__init__(config, layer_id)
        self.attention, self.feed_forward = RwkvSelfAttention(config, layer_id), RwkvFeedForward(config, layer_id)

    def forward(self, hidden: Tensor, state: list[Tensor] | None = None, seen: list[Tensor] | None = None) -> Tensor:
        hidden = self.pre_ln(hidden) if self.layer_id == 0 else hidden
        mixed, _ = self.attention(_norm(self.ln1, hidden, self.config, self.layer_id), state, state is not None)
        if seen is not None:
            seen.append(mixed)
        hidden = hidden + mixed  # both mixers write to `state` in place
        return hidden + self.feed_forward(_norm(self.ln2, hidden, self.config, self.layer_id), state=state)

class RwkvOutput(stock.RwkvOutput):
    cache = past_key_values = None  # the classifier reads them

class RwkvModel(stock.RwkvModel):
    def forward(self, input_ids: Tensor | None, state: list[Tensor] | None, **given: Any) -> RwkvOutput:
        config, mask, depth_pass = self.config, given["attention_mask"], given.get("depth_pass") or self.new_pass()
        if (input_ids is None) == (given["inputs_embeds"] is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds.")
        if mask is not None and not mask[:, 0].all():
            warnings.warn("RWKV reads left padding as text. Pad on the right, or batch equal lengths.", stacklevel=1)
        if state is not None and state[4][0, 0, 0] > _UNUSED >= state[4][0, 0, depth_pass.exit_depth - 1]:
            raise TaperedError("This state was filled at a shallower exit. Keep one depth for a sequence.")
        hidden = given["inputs_embeds"] if input_ids is None else self.embeddings(input_ids)
        use_cache = config.use_cache and not self.training if given["use_cache"] is None else given["use_cache"]
        if state is None and use_cache and not (self.training and self.is_gradient_checkpointing):
            shape = (len(hidden), config.hidden_size, self.built_depth)
            state = [hidden.new_zeros(shape, dtype=hidden.dtype if i <= 1 else torch.float32) for i in range(5)]
            state[4] += _UNUSED
        wanted = (given.get(name, getattr(config, name)) for name in ("output_hidden_states", "output_attentions"))
        states, seen = (list[Tensor]() if is_wanted else None for is_wanted in wanted)
        for block in self.blocks[: depth_pass.exit_depth]:
            states = None if states is None else [*states, hidden]
            hidden = block(hidden, state, seen, depth_pass=depth_pass)
        hidden = self.normalize(hidden, depth_pass.exit_depth)
        return RwkvOutput(hidden, state, states and (*states, hidden), seen and tuple(seen))

class RwkvForCausalLM(stock.RwkvForCausalLM):
    def forward(self, labels: Tensor | None, logits_to_keep: int | Tensor, **given: Any) -> stock.RwkvCausalLMOutput:
        outputs = self.rwkv(**given)
        logits = self.head(kept_states(outputs.last_hidden_state, logits_to_keep))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **given)
        return stock.RwkvCausalLMOutput(loss, logits, outputs.state, outputs.hidden_states, outputs.attentions)

class TaperedRwkvModel(TaperedModelMixin, RwkvModel):
    def normalize(self, state: Tensor, depth: int) -> Tensor:
        return _norm(self.ln_out, state, self.config, depth)

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None, state: list[Tensor] | None = None, use_cache: bool | None = None,
        output_attentions: bool | None = None, output_hidden_states: bool | None = None, *,
        exit_depth: int | None = None, **kwargs: Any,
    ) -> Any:
        wanted = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        kwargs |= {name: value for name, value in wanted.items() if value is not None} | {"exit_depth": exit_depth}
        kwargs.update(inputs_embeds=inputs_embeds, state=state, use_cache=use_cache)
        return super().forward(input_ids, attention_mask, **kwargs)

class TaperedRwkvForCausalLM(TaperedCausalLMMixin, RwkvForCausalLM, GenerationMixin):
    def _reorder_cache(self, state: list[Tensor], beams: Tensor) -> list[Tensor]:
        return [part[beams] for part in state]

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None, state: list[Tensor] | None = None, labels: Tensor | None = None,
        use_cache: bool | None = None, output_attentions: bool | None = None, output_hidden_states: bool | None = None,
        return_dict: bool | None = None, logits_to_keep: int | Tensor = 0, *, exit_depth: int | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.update(output_attentions=output_attentions, output_hidden_states=output_hidden_states, state=state)
        kwargs.update(return_dict=return_dict, logits_to_keep=logits_to_keep, exit_depth=exit_depth, labels=labels)
        return super().forward(input_ids, attention_mask, inputs_embeds=inputs_embeds, use_cache=use_cache, **kwargs)

class TaperedRwkvForSequenceClassification(TaperedSequenceClassificationMixin, stock.RwkvPreTrainedModel): ...
