"""GPT-2 with a width for each layer, DWA and exits."""

from typing import Any

from torch import Tensor
from transformers import Cache, GenerationMixin, GPT2Config
from transformers.models.gpt2 import modeling_gpt2 as stock

from .configuration_tapered import TaperedConfigMixin
from .family_tapered import Family, Mlp
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin, TaperedSequenceClassificationMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


class TaperedGPT2Config(TaperedConfigMixin, GPT2Config):
    family = Family(
        "gpt2",
        "GPT2",
        mlp=Mlp(("c_fc",), "c_proj", transposed=True, norms=("ln_2",)),
        layers="h",
        final_norm="ln_f",
        width_field="n_inner",
        layer_class=lambda config, index: "GPT2Block",
    )


class GPT2Block(TaperedLayerMixin, stock.GPT2Block):
    pass


class TaperedGPT2ForSequenceClassification(TaperedSequenceClassificationMixin, stock.GPT2PreTrainedModel):
    pass


class TaperedGPT2ForTokenClassification(TaperedHeadMixin, stock.GPT2ForTokenClassification):
    pass


class TaperedGPT2ForQuestionAnswering(TaperedHeadMixin, stock.GPT2ForQuestionAnswering):
    pass


class TaperedGPT2DoubleHeadsModel(TaperedHeadMixin, stock.GPT2DoubleHeadsModel, GenerationMixin):
    pass


class TaperedGPT2Model(TaperedModelMixin, stock.GPT2Model):
    def forward(
        self,
        input_ids: Tensor | None = None,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        past_key_values: Cache | None = None,
        exit_depth: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """The tapered call, with its arguments in the order of the stock model's."""
        return super().forward(
            input_ids,
            attention_mask,
            cache=cache,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            encoder_hidden_states=encoder_hidden_states,
            encoder_attention_mask=encoder_attention_mask,
            use_cache=use_cache,
            past_key_values=past_key_values,
            exit_depth=exit_depth,
            **kwargs,
        )


class TaperedGPT2ForCausalLM(TaperedCausalLMMixin, stock.GPT2LMHeadModel, GenerationMixin):
    def forward(
        self,
        input_ids: Tensor | None = None,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        past_key_values: Cache | None = None,
        exit_depth: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """The tapered call, with its arguments in the order of the stock model's."""
        return super().forward(
            input_ids,
            attention_mask,
            cache=cache,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            encoder_hidden_states=encoder_hidden_states,
            encoder_attention_mask=encoder_attention_mask,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            past_key_values=past_key_values,
            exit_depth=exit_depth,
            **kwargs,
        )
