"""GPT-NeoX with a width for each layer, DWA and exits."""

from typing import Any

from torch import Tensor
from transformers import Cache, GenerationMixin, GPTNeoXConfig
from transformers.models.gpt_neox import modeling_gpt_neox as stock

from .configuration_tapered import Family, TaperedConfigMixin
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin, TaperedSequenceClassificationMixin
from .modeling_tapered import TaperedLayerMixin, TaperedModelMixin


# fmt: off
class TaperedGPTNeoXConfig(TaperedConfigMixin, GPTNeoXConfig):
    family = Family("gpt_neox", "GPTNeoX", final_norm="final_layer_norm", layer_class=lambda *_: "GPTNeoXLayer")

class GPTNeoXLayer(TaperedLayerMixin, stock.GPTNeoXLayer): ...
class TaperedGPTNeoXForSequenceClassification(TaperedSequenceClassificationMixin, stock.GPTNeoXPreTrainedModel): ...
class TaperedGPTNeoXForTokenClassification(TaperedHeadMixin, stock.GPTNeoXForTokenClassification): ...
class TaperedGPTNeoXForQuestionAnswering(TaperedHeadMixin, stock.GPTNeoXForQuestionAnswering): ...

# The stock calls take their arguments in an order of their own.
class TaperedGPTNeoXModel(TaperedModelMixin, stock.GPTNeoXModel):
    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None, cache: Cache | None = None, use_cache: bool | None = None, *,
        past_key_values: Cache | None = None, exit_depth: int | None = None, **kwargs: Any,
    ) -> Any:
        return super().forward(
            input_ids, attention_mask, position_ids=position_ids, inputs_embeds=inputs_embeds, cache=cache,
            use_cache=use_cache, past_key_values=past_key_values, exit_depth=exit_depth, **kwargs,
        )

class TaperedGPTNeoXForCausalLM(TaperedCausalLMMixin, stock.GPTNeoXForCausalLM, GenerationMixin):
    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None, cache: Cache | None = None, labels: Tensor | None = None,
        use_cache: bool | None = None, logits_to_keep: int | Tensor = 0, *, past_key_values: Cache | None = None,
        exit_depth: int | None = None, **kwargs: Any,
    ) -> Any:
        return super().forward(
            input_ids, attention_mask, position_ids=position_ids, inputs_embeds=inputs_embeds, cache=cache,
            labels=labels, use_cache=use_cache, logits_to_keep=logits_to_keep, past_key_values=past_key_values,
            exit_depth=exit_depth, **kwargs,
        )
