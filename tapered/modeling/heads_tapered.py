"""Stock heads on a tapered base model."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.utils import ModelOutput

from .configuration_tapered import TaperedConfigMixin
from .errors_tapered import TaperedError
from .global_effects_tapered import announce_language_model, inherit_weight_names
from .modeling_tapered import TaperedPreTrainedMixin, layerless
from .telescopic_tapered import LossWatch, can_draw, draw_depth


class TaperedHeadMixin(TaperedPreTrainedMixin):
    """Any stock head. Its own `forward` passes `exit_depth` on to the base model."""

    def __init__(self, config: TaperedConfigMixin) -> None:
        # The stock `__init__` insists on a stock body. With no layers and on the meta device, that costs nothing.
        with torch.device("meta"):
            super().__init__(layerless(config))
        self.config = config
        head_parts = [child for child in self.children() if child is not self.base_model]

        base_model = config.family.tapered_class("Model")(config)
        base_model.feeds_language_head = isinstance(self, TaperedCausalLMMixin)
        setattr(self, self.base_model_prefix, base_model)

        for part in head_parts:
            part.to_empty(device=base_model.device)
            part.apply(reset_parameters)
        self.post_init()


def reset_parameters(module: Any) -> None:
    """Give a module torch's default weights, since a stock `_init_weights` may leave some as it finds them."""
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


class TaperedSequenceClassificationMixin(TaperedHeadMixin, GenericForSequenceClassification):
    """transformers' usual classifier, for a family that has no class for it."""


class TaperedCausalLMMixin(TaperedHeadMixin):
    """A stock causal language model, with the telescopic loss."""

    _warned_of_exit = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        announce_language_model(cls)
        inherit_weight_names(cls, cls.config_class.family.model_type)

    def head_logits(self, hidden: Tensor) -> Tensor:
        """The logits for a `last_hidden_state`, with the family's scaling or capping."""
        logits = self.get_output_embeddings()(hidden)
        return self.config.family.scale_logits(logits, self.config)

    def exit_logits(self, state: Tensor, depth: int) -> Tensor:
        """The logits of the exit that reads `state`, which is Y_depth."""
        return self.head_logits(self.base_model.read_exit(state, depth))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        past_key_values: Cache | None = None,
        exit_depth: int | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> ModelOutput | tuple[Any, ...]:
        """The stock call, up to `exit_depth`.

        In training, a depth sampler adds a drawn exit's loss to `loss`. `loss_terms` then holds the full depth's term,
        the exit's term and the drawn depth.
        """
        depth = self.base_model.resolve_depth(exit_depth)
        if not self.training and not torch.compiler.is_compiling():
            self.warn_if_untrained(depth)
        kwargs["exit_depth"] = depth
        kwargs[self.cache_name] = past_key_values if cache is None else cache

        sampler = self.config.depth_sampler
        caller_adds_exit_term = "loss_watch" in kwargs
        is_telescopic = self.training and sampler is not None and labels is not None and not caller_adds_exit_term
        if is_telescopic:
            drawn = draw_depth(sampler, depth)
            self.config.depth_sampler_unused = False
            # The full pass holds the prefix, so the drawn exit costs one more head and no more layers.
            kwargs["depth_pass"] = self.base_model.new_pass(depth, keep=(drawn,))
            kwargs["loss_watch"] = LossWatch()

        outputs = super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            return_dict=True,
            **kwargs,
        )

        if is_telescopic:
            state = kept_states(kwargs["depth_pass"].states[drawn], logits_to_keep)
            exit_loss = self.loss_function(self.exit_logits(state, drawn), labels, self.config.vocab_size, **kwargs)
            self.loss_terms = (outputs.loss.detach(), exit_loss.detach(), drawn)
            outputs.loss = outputs.loss + exit_loss
            kwargs["loss_watch"].watch_loss(outputs.loss)
        return self._as_asked(outputs, return_dict)

    def generate_batch(self, *args: Any, exit_depth: int | None = None, **kwargs: Any) -> Any:
        """transformers' continuous batching, up to `exit_depth`."""
        if self.config.kv_heads_per_layer is not None:
            raise TaperedError("Continuous batching needs the same heads in every layer. Use generate.")
        if exit_depth is None:
            return super().generate_batch(*args, **kwargs)
        # The stock call passes no options on to the model. A shallow copy shares the weights, and can have a depth of
        # its own without changing anything that other threads see.
        view: Any = copy.copy(self)
        view.forward = functools.partial(self.forward, exit_depth=self.base_model.resolve_depth(exit_depth))
        return view.generate_batch(*args, **kwargs)

    def has_usable_exit(self, depth: int) -> bool:
        """Whether the exit at `depth` is the last one, has a lens, or was trained."""
        if depth >= len(self.base_model.decoder_layers) or self.config.exit_lens:
            return True
        return can_draw(self.config.depth_sampler, depth) and not self.config.depth_sampler_unused

    def warn_if_untrained(self, depth: int) -> None:
        """Warn, once for each model, of an exit that will predict badly."""
        if self.has_usable_exit(depth) or self._warned_of_exit:
            return
        self._warned_of_exit = True
        warnings.warn(
            f"The exit at depth {depth} was neither trained nor fitted. "
            "Fit it with `tapered convert --schedule keep --exit-lens`, or train with depth_sampler set.",
            stacklevel=1,
        )


def kept_states(states: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """The positions of `states`, which is `(batch, tokens, hidden)`, that a stock head reads."""
    if isinstance(logits_to_keep, int):  # the last few, or with 0 all
        return states[:, -logits_to_keep:]
    if logits_to_keep.ndim == 1:  # the same positions in every row
        return states[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return states[logits_to_keep]
    return states.take_along_dim(logits_to_keep[..., None], dim=1)  # positions for each row
