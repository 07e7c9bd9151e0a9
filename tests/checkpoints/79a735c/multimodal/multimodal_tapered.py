"""A stock multimodal model around a tapered text decoder. Its towers and projector stay as they are."""

import contextlib
import copy
import inspect
import os
from typing import Any, ClassVar

import transformers
from huggingface_hub.dataclasses import strict
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .configuration_tapered import Stock
from .heads_tapered import kept_states
from .modeling_tapered import TaperedModelMixin
from .telescopic_tapered import LossWatch, draw_depth


def _of_text(name: str) -> property:
    """So that setting it on the whole config, or in `from_pretrained`, is not silently lost."""
    return property(
        lambda self: getattr(self.text_config, name), lambda self, value: setattr(self.text_config, name, value)
    )


def _copy_attention(source: Any, target: Any) -> None:
    """Each part may have its own kind, and the public setter would give one to all."""
    for old, new in [
        (source, target),
        *((getattr(source, name), getattr(target, name)) for name in source.sub_configs),
    ]:
        if old is not None:
            new._attn_implementation_internal = old._attn_implementation


class MultimodalConfigMixin(Stock):
    """The tapered fields are in `text_config`."""

    text_class: ClassVar[Any]
    stock_class: ClassVar[Any]
    own_classes: ClassVar[dict[str, str]]  # by Auto class
    exit_depth, depth_sampler = _of_text("exit_depth"), _of_text("depth_sampler")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.sub_configs = cls.sub_configs | {"text_config": cls.text_class}
        cls.register_for_auto_class()  # makes every save copy this code
        strict(cls)

    def __post_init__(self, **kwargs: Any) -> None:
        text: Any = self.text_config  # type: ignore[has-type]
        text = text if isinstance(text, self.text_class) else self.text_class.from_dict(dict(text or {}))
        text.update({name: kwargs.pop(name) for name in kwargs.keys() & {"exit_depth", "depth_sampler"}})
        self.text_config = text.to_stock()
        super().__post_init__(**kwargs)
        self.text_config = text
        self._name_own_code()

    def to_stock(self) -> Any:
        fields = {name: value for name, value in self.to_dict().items() if name not in ("model_type", "auto_map")}
        stock = self.stock_class(**copy.deepcopy(fields) | {"text_config": self.text_config.to_stock()})
        _copy_attention(self, stock)
        return stock

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        self._name_own_code()
        super().save_pretrained(save_directory, *args, **kwargs)

    def _name_own_code(self) -> None:
        file = type(self).__module__.rpartition(".")[2]
        self.auto_map = {auto: f"{file}.{name}" for auto, name in self.own_classes.items()}


class MultimodalMixin(Stock):
    """Takes `exit_depth`. With a head, in training, a depth sampler adds a drawn exit's loss to `loss`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        stock_forward = cls.forward
        if hasattr(cls, "generate"):  # Trainer's label smoothing shifts the labels only for the names in here
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[cls.__name__] = cls.__name__
            with contextlib.suppress(TypeError):  # where `transformers serve` looks it up
                setattr(type(transformers), cls.__name__, cls)

        def forward(self: MultimodalMixin, *args: Any, **kwargs: Any) -> Any:
            return self._call(stock_forward, dict(zip(names[1:], args, strict=False)) | kwargs)

        # Trainer and `generate` read from the signature which inputs a model takes.
        *named, rest = (signature := inspect.signature(stock_forward)).parameters.values()
        depth, names = inspect.Parameter("exit_depth", rest.KEYWORD_ONLY, default=None), list(signature.parameters)
        forward.__signature__ = signature.replace(parameters=[*named, depth, rest])  # type: ignore[attr-defined]
        cls.forward = forward

    def __init__(self, config: Any) -> None:
        super().__init__(config.to_stock())
        stock, family = self.config, config.text_config.family
        _copy_attention(stock, config)
        for module in self.modules():  # one config, as in a stock model, so that later changes reach every part
            if getattr(module, "config", None) is stock:
                module.config = config
        self.decoder_path = next(name for name, part in self.named_modules() if type(part) is family.stock_model())
        self.set_submodule(self.decoder_path, family.own_class("Model")(config.text_config))
        self.post_init()

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type = "AutoModel") -> None:
        """Do nothing: the config saves the code and the whole `auto_map`."""

    def _call(self, forward: Any, given: dict[str, Any]) -> Any:
        body: TaperedModelMixin = self.get_submodule(self.decoder_path)
        sampler, labels = body.config.depth_sampler, given.get("labels")
        if not self.training or sampler is None or labels is None or "loss_watch" in given:
            return forward(self, **given)
        depth, as_dict = body.resolve_depth(given.get("exit_depth")), given.pop("return_dict", None)
        drawn, body.config.depth_sampler_unused = draw_depth(sampler, depth), False
        depth_pass, watch = body.new_pass(depth, keep=(drawn,)), LossWatch()
        outputs = forward(self, **given, depth_pass=depth_pass, loss_watch=watch, return_dict=True)
        state = body.read_exit(kept_states(depth_pass.states[drawn], given.get("logits_to_keep", 0)), drawn)
        logits = body.config.family.scale_logits(self.get_output_embeddings()(state), body.config)
        counted = {name: given[name] for name in given.keys() & {"num_items_in_batch", "shift_labels"}}
        terms = outputs.loss, self.loss_function(logits, labels, logits.shape[-1], **counted)
        outputs.loss, self.loss_terms = terms[0] + terms[1], (terms[0].detach(), terms[1].detach(), drawn)
        watch.watch_loss(outputs.loss)
        return outputs.to_tuple() if as_dict is False else outputs
