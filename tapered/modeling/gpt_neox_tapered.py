"""GPT-NeoX with a width for each layer, DWA and exits."""

from typing import Any

from torch import Tensor
from transformers import Cache, GenerationMixin, GPTNeoXConfig
from transformers.models.gpt_neox import modeling_gpt_neox as stock

from .configuration_tapered import TaperedConfigMixin
from .family_tapered import Family, Mlp
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin, TaperedSequenceClassificationMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


class TaperedGPTNeoXConfig(TaperedConfigMixin, GPTNeoXConfig):
    family = Family(
        "gpt_neox",
        "GPTNeoX",
        mlp=Mlp(("dense_h_to_4h",), "dense_4h_to_h"),
        final_norm="final_layer_norm",
        layer_class=lambda config, index: "GPTNeoXLayer",
    )


class GPTNeoXLayer(TaperedLayerMixin, stock.GPTNeoXLayer):
    pass


class TaperedGPTNeoXForSequenceClassification(TaperedSequenceClassificationMixin, stock.GPTNeoXPreTrainedModel):
    pass


class TaperedGPTNeoXForTokenClassification(TaperedHeadMixin, stock.GPTNeoXForTokenClassification):
    pass


class TaperedGPTNeoXForQuestionAnswering(TaperedHeadMixin, stock.GPTNeoXForQuestionAnswering):
    pass


class TaperedGPTNeoXModel(TaperedModelMixin, stock.GPTNeoXModel):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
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
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            use_cache=use_cache,
            past_key_values=past_key_values,
            exit_depth=exit_depth,
            **kwargs,
        )


class TaperedGPTNeoXForCausalLM(TaperedCausalLMMixin, stock.GPTNeoXForCausalLM, GenerationMixin):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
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
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            past_key_values=past_key_values,
            exit_depth=exit_depth,
            **kwargs,
        )
