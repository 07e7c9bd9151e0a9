"""Stock heads on a tapered base model."""

import contextlib
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import Cache
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from .configuration_tapered import TaperedConfigMixin
from .modeling_tapered import TaperedPreTrainedMixin, layerless
from .telescopic_tapered import LossWatch, can_draw, draw_depth


class TaperedHeadMixin(TaperedPreTrainedMixin):
    """Any stock head. Its own `forward` passes `exit_depth` on to the base model."""

    def __init__(self, config: TaperedConfigMixin) -> None:
        # The stock `__init__` insists on a stock body. With no layers and on the meta device, that costs nothing.
        with torch.device("meta"):
            super().__init__(layerless(config))
        self.config, head = config, [child for child in self.children() if child is not self.base_model]
        setattr(self, self.base_model_prefix, config.family.own_class("Model")(config))
        self.base_model.feeds_language_head = isinstance(self, TaperedCausalLMMixin)
        for child in head:
            child.to_empty(device=self.base_model.device).apply(lambda m: getattr(m, "reset_parameters", bool)())
        self.post_init()


class TaperedSequenceClassificationMixin(TaperedHeadMixin, GenericForSequenceClassification):
    """transformers' usual classifier, for a family that has no class for it."""


class TaperedCausalLMMixin(TaperedHeadMixin):
    """A stock causal language model, with the telescopic loss."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        names[cls.__name__] = cls.__name__  # Trainer's label smoothing shifts the labels only for the names in here
        with contextlib.suppress(TypeError):  # `transformers serve` looks it up in one of several copies of the module
            setattr(type(transformers), cls.__name__, cls)
        # Some families store a weight under another name than the module's. Files keep the stock name.
        if renamings := get_checkpoint_conversion_mapping(names.get(cls.config_class.family.model_type, "")):
            register_checkpoint_conversion_mapping(cls.__name__, renamings, overwrite=True)

    def head_logits(self, hidden: Tensor) -> Tensor:
        """The logits for a `last_hidden_state`, with the family's scaling or capping."""
        return self.config.family.scale_logits(self.get_output_embeddings()(hidden), self.config)

    def exit_logits(self, state: Tensor, depth: int) -> Tensor:
        """The logits of the exit that reads `state`, which is Y_depth."""
        return self.head_logits(self.base_model.read_exit(state, depth))

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, position_ids: Tensor | None = None,
        cache: Cache | None = None, inputs_embeds: Tensor | None = None, labels: Tensor | None = None,
        use_cache: bool | None = None, logits_to_keep: int | Tensor = 0, *, past_key_values: Cache | None = None,
        exit_depth: int | None = None, return_dict: bool | None = None, **kwargs: Any,
    ) -> ModelOutput | tuple[Any, ...]:  # fmt: skip
        """The stock call, up to `exit_depth`. In training, a depth sampler adds a drawn exit's loss to `loss`."""
        body, sampler, depth = self.base_model, self.config.depth_sampler, self.base_model.resolve_depth(exit_depth)
        if not self.training and not torch.compiler.is_compiling():
            self.warn_if_untrained(depth)
        kwargs |= {self.cache_name: past_key_values if cache is None else cache, "exit_depth": depth}
        # `loss_watch=False` is how a caller says that it adds the exit's term itself.
        is_telescopic = self.training and sampler is not None and labels is not None and "loss_watch" not in kwargs
        if is_telescopic:  # the full pass holds the prefix, so the drawn exit costs one more head and no more layers
            drawn, self.config.depth_sampler_unused = draw_depth(sampler, depth), False
            kwargs |= {"depth_pass": body.new_pass(depth, keep=(drawn,)), "loss_watch": LossWatch()}
        outputs = super().forward(
            input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, inputs_embeds=inputs_embeds,
            labels=labels, use_cache=use_cache, logits_to_keep=logits_to_keep, return_dict=True, **kwargs,
        )  # fmt: skip
        if is_telescopic:
            logits = self.exit_logits(kept_states(kwargs["depth_pass"].states[drawn], logits_to_keep), drawn)
            terms = outputs.loss, self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
            outputs.loss, self.loss_terms = terms[0] + terms[1], (terms[0].detach(), terms[1].detach(), drawn)
            kwargs["loss_watch"].watch_loss(outputs.loss)
        return self._as_asked(outputs, return_dict)

    def generate_batch(self, *args: Any, exit_depth: int | None = None, **kwargs: Any) -> Any:
        """The stock call passes no options on to the model, so the config holds the depth meanwhile."""
        usual, self.config.exit_depth = self.config.exit_depth, self.base_model.resolve_depth(exit_depth)
        try:
            return super().generate_batch(*args, **kwargs)
        finally:
            self.config.exit_depth = usual

    def has_usable_exit(self, depth: int) -> bool:
        is_trained = can_draw(self.config.depth_sampler, depth) and not self.config.depth_sampler_unused
        return depth >= len(self.base_model.decoder_layers) or self.config.exit_lens or is_trained

    def warn_if_untrained(self, depth: int) -> None:
        if not self.has_usable_exit(depth) and "_warned" not in vars(self):  # once for each model
            self._warned = True
            fix = "Fit it with `tapered convert --schedule keep --exit-lens`, or train with depth_sampler set."
            warnings.warn(f"The exit at depth {depth} was neither trained nor fitted. {fix}", stacklevel=1)


def kept_states(states: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """The positions that a stock head reads: the last few, a list for all rows or for each, or a mask."""
    if isinstance(logits_to_keep, int) or logits_to_keep.ndim == 1:
        return states[:, -logits_to_keep:] if isinstance(logits_to_keep, int) else states[:, logits_to_keep]
    is_mask = logits_to_keep.dtype == torch.bool
    return states[logits_to_keep] if is_mask else states.take_along_dim(logits_to_keep[..., None], dim=1)
