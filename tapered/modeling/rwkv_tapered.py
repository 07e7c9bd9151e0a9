"""RWKV with a width for each layer, DWA and exits.

The stock model drops keyword arguments on the way to a block. Outside training it also halves its state every few
blocks, which would put DWA's sources on different scales. Here the state is divided only on its way into each norm.
That gives the same bits, but float16 may overflow, so use bfloat16 or float32.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, RwkvConfig
from transformers.models.rwkv import modeling_rwkv as stock

from .configuration_tapered import TaperedConfigMixin
from .errors_tapered import TaperedError
from .family_tapered import Family, Mlp
from .heads_tapered import TaperedCausalLMMixin, TaperedSequenceClassificationMixin, kept_states
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin

# The state is five tensors of `(batch, hidden, layers)`. The last holds running maxima, which start at this.
_UNUSED = -1e30


class TaperedRwkvConfig(TaperedConfigMixin, RwkvConfig):
    family = Family(
        "rwkv",
        "Rwkv",
        mlp=Mlp(("key",), "value", name="feed_forward", reads_neighbours=True, norms=("ln2",)),
        layers="blocks",
        final_norm="ln_out",
        layer_class=lambda config, index: "RwkvBlock",
    )


def _rescaled_norm(norm: nn.Module, hidden: Tensor, config: RwkvConfig, depth: int) -> Tensor:
    """The norm of the state, at the scale that the stock model has at this depth."""
    if norm.training or config.rescale_every <= 0 or depth < config.rescale_every:
        return norm(hidden)
    return norm(hidden / 2 ** (depth // config.rescale_every))


def _doubled(hidden: Tensor) -> Tensor:
    """The stock shortcut for a single token mixes up the rows of a batch. Given twice, a token takes the usual path."""
    batch, tokens, _ = hidden.shape
    if tokens == 1 and batch > 1:
        return hidden.expand(-1, 2, -1)
    return hidden


class RwkvSelfAttention(stock.RwkvSelfAttention):
    def extract_key_value(self, hidden: Tensor, state: list[Tensor] | None = None) -> tuple[Any, ...]:
        tokens = hidden.shape[1]
        receptance, key, value, state = super().extract_key_value(_doubled(hidden), state)
        return receptance[:, :tokens], key[:, :tokens], value[:, :tokens], state


class RwkvFeedForward(stock.RwkvFeedForward):
    def forward(self, hidden: Tensor, state: list[Tensor] | None = None) -> Tensor:
        output, _ = super().forward(_doubled(hidden), state)
        return output[:, : hidden.shape[1]]


class RwkvBlock(TaperedLayerMixin, stock.RwkvBlock):
    def __init__(self, config: RwkvConfig, layer_id: int) -> None:
        super().__init__(config, layer_id)
        self.attention = RwkvSelfAttention(config, layer_id)
        self.feed_forward = RwkvFeedForward(config, layer_id)

    def forward(
        self,
        hidden: Tensor,
        state: list[Tensor] | None = None,
        attentions: list[Tensor] | None = None,
    ) -> Tensor:
        """Both mixers write to `state` in place. The attention's output is appended to `attentions`."""
        if self.layer_id == 0:
            hidden = self.pre_ln(hidden)
        normed = _rescaled_norm(self.ln1, hidden, self.config, self.layer_id)
        mixed, _ = self.attention(normed, state, state is not None)
        if attentions is not None:
            attentions.append(mixed)
        hidden = hidden + mixed
        normed = _rescaled_norm(self.ln2, hidden, self.config, self.layer_id)
        return hidden + self.feed_forward(normed, state=state)


class RwkvOutput(stock.RwkvOutput):
    # The classifier reads these.
    cache = None
    past_key_values = None


class RwkvModel(stock.RwkvModel):
    def forward(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        state: list[Tensor] | None,
        use_cache: bool | None,
        **kwargs: Any,
    ) -> RwkvOutput:
        depth_pass = kwargs.get("depth_pass") or self.new_pass()
        depth = depth_pass.exit_depth
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds.")
        if attention_mask is not None and not attention_mask[:, 0].all():
            warnings.warn("RWKV reads left padding as text. Pad on the right, or batch equal lengths.", stacklevel=1)
        if state is not None:
            maxima = state[4][0, 0]
            if maxima[0] > _UNUSED and maxima[depth - 1] <= _UNUSED:
                raise TaperedError("This state was filled at a shallower exit. Keep one depth for a sequence.")

        hidden = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        is_checkpointing = self.training and self.is_gradient_checkpointing
        if state is None and use_cache and not is_checkpointing:
            state = self._new_state(hidden)

        wants_states = kwargs.get("output_hidden_states", self.config.output_hidden_states)
        wants_attentions = kwargs.get("output_attentions", self.config.output_attentions)
        hidden_states = []
        attentions: list[Tensor] | None = [] if wants_attentions else None
        for block in self.blocks[:depth]:
            if wants_states:
                hidden_states.append(hidden)
            hidden = block(hidden, state, attentions, depth_pass=depth_pass)
        hidden = self.normalize(hidden, depth)
        return RwkvOutput(
            last_hidden_state=hidden,
            state=state,
            hidden_states=(*hidden_states, hidden) if wants_states else None,
            attentions=None if attentions is None else tuple(attentions),
        )

    def _new_state(self, hidden: Tensor) -> list[Tensor]:
        shape = (len(hidden), self.config.hidden_size, self.built_depth)
        dtypes = (hidden.dtype, hidden.dtype, torch.float32, torch.float32, torch.float32)
        state = [hidden.new_zeros(shape, dtype=dtype) for dtype in dtypes]
        state[4] += _UNUSED
        return state


class RwkvForCausalLM(stock.RwkvForCausalLM):
    def forward(self, labels: Tensor | None, logits_to_keep: int | Tensor, **kwargs: Any) -> stock.RwkvCausalLMOutput:
        outputs = self.rwkv(**kwargs)
        logits = self.head(kept_states(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return stock.RwkvCausalLMOutput(loss, logits, outputs.state, outputs.hidden_states, outputs.attentions)


class TaperedRwkvModel(TaperedModelMixin, RwkvModel):
    def normalize(self, state: Tensor, depth: int) -> Tensor:
        return _rescaled_norm(self.ln_out, state, self.config, depth)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        state: list[Tensor] | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        *,
        exit_depth: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """The tapered call, with its arguments in the order of the stock RWKV's."""
        if output_attentions is not None:
            kwargs["output_attentions"] = output_attentions
        if output_hidden_states is not None:
            kwargs["output_hidden_states"] = output_hidden_states
        return super().forward(
            input_ids,
            attention_mask,
            inputs_embeds=inputs_embeds,
            state=state,
            use_cache=use_cache,
            exit_depth=exit_depth,
            **kwargs,
        )


class TaperedRwkvForCausalLM(TaperedCausalLMMixin, RwkvForCausalLM, GenerationMixin):
    def _reorder_cache(self, state: list[Tensor], beams: Tensor) -> list[Tensor]:
        return [part[beams] for part in state]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        state: list[Tensor] | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        exit_depth: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """The tapered call, with its arguments in the order of the stock RWKV's."""
        return super().forward(
            input_ids,
            attention_mask,
            inputs_embeds=inputs_embeds,
            state=state,
            labels=labels,
            use_cache=use_cache,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            return_dict=return_dict,
            logits_to_keep=logits_to_keep,
            exit_depth=exit_depth,
            **kwargs,
        )


class TaperedRwkvForSequenceClassification(TaperedSequenceClassificationMixin, stock.RwkvPreTrainedModel):
    pass
