"""For a family whose classes are not transformers' but its author's. Their files lie beside this one, as own_*."""

import copy
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch
from torch import nn

from .configuration_tapered import Stock, TaperedConfigMixin, TaperedError
from .detected_tapered import DetectedConfigMixin, DetectedFamily, DetectedModelMixin
from .heads_tapered import TaperedHeadMixin
from .modeling_tapered import TaperedPreTrainedMixin


@dataclass(eq=False)
class RegisteredFamily(DetectedFamily):
    stock_settings: Any = None  # the config's class
    stock_head: Any = None
    layer_mixin: Any = None
    has_cache: bool = True
    code_hash: str = ""  # of the author's files
    requires: tuple[str, ...] = ()  # the packages that its code imports, besides torch and transformers
    hints: dict[str, Any] = field(default_factory=dict)  # as `register_family` was given them

    def stock_config(self) -> Any:
        return self.stock_settings

    def tapered_layer(self, kind: type) -> type:
        if kind not in getattr(getattr(self.module, kind.__name__, None), "__bases__", ()):  # of a config met later
            made = type(kind.__name__, (self.layer_mixin, kind), {"__module__": self.module.__name__})
            setattr(self.module, kind.__name__, made)
        return super().tapered_layer(kind)

    def resize(self, layer: nn.Module, width: int) -> list[nn.Module]:
        for module in (resized := super().resize(layer, width)):  # `_init_weights` may leave a Linear as it finds it
            getattr(module, "reset_parameters", bool)()
        return resized


class ConfigDefaults:
    """Goes last. What transformers' own decoders all have, and this one need not."""

    use_cache, tie_word_embeddings, max_position_embeddings = True, False, 2**20
    bos_token_id = eos_token_id = pad_token_id = None


class RegisteredConfigMixin(DetectedConfigMixin):
    family: ClassVar[RegisteredFamily]
    has_no_defaults_at_init = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.attribute_map = {name: to for name, to in cls.attribute_map.items() if name != "intermediate_size"}
        # The author's annotations were perhaps never meant to be enforced.
        cls.__validators__ = {name: own for name, own in cls.__validators__.items() if name in _OURS}

    def __post_init__(self, **kwargs: Any) -> None:
        """The author's class fills in its own fields, since a subclass never runs an `__init__` written by hand."""
        given = {name: value for name, value in vars(self).items() if name not in _OURS} | kwargs
        given.pop("model_type", None)
        if self.stock_intermediate_size is not None:
            given["intermediate_size"] = self.stock_intermediate_size
        stock = self.family.stock_config()(**given)
        self.__dict__.update({name: value for name, value in vars(stock).items() if name not in _OURS})
        if "use_cache" in given:  # transformers drops it, unless the class declares it
            self.use_cache = given["use_cache"]
        self.intermediate_size = self.intermediate_size or getattr(stock, "intermediate_size", 4 * self.hidden_size)
        self._name_own_code()
        self.validate_depth()

    def to_diff_dict(self) -> dict[str, Any]:
        return super().to_diff_dict() | {"own_code_hash": self.family.code_hash}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """transformers prefers a registered class to a checkpoint's code, even when told to trust that."""
        given = dict(config_dict)
        if kwargs.pop("own_code_hash", given.pop("own_code_hash", None)) not in (None, cls.family.code_hash):
            raise TaperedError(
                f"This checkpoint was saved with other code than the registered {cls.family.model_type}. To run its "
                "own, load it with trust_remote_code=True before registering. To run yours, pass own_code_hash=None."
            )
        return super().from_dict(given, **kwargs)


_OURS = {each.name for each in fields(DetectedConfigMixin)}


class RegisteredMixin(Stock):
    """Goes first, in the base model and the one with a head."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "config_class"):
            cls.base_model_prefix = cls.config_class.family.stock_head.base_model_prefix

    def _initialize_weights(self, *args: Any, **kwargs: Any) -> None:
        # As for any custom code, whose `_init_weights` might write over weights that were loaded.
        super(TaperedPreTrainedMixin, self)._initialize_weights(*args, **kwargs)  # type: ignore[misc]


class RegisteredModelMixin(DetectedModelMixin):
    def build_layers(self, config: Any) -> None:
        is_built = "_modules" in vars(self)  # by the head
        self.resize_layers(config) if is_built else super().build_layers(config)


class RegisteredHeadMixin(RegisteredMixin):
    """The author's head builds its own base model, which is then tapered in place, so ties between the two hold."""

    def __init__(self, config: TaperedConfigMixin) -> None:
        super(TaperedHeadMixin, self).__init__(config.to_stock())  # type: ignore[misc]
        self.base_model.__class__ = config.family.own_class("Model")
        self.base_model.__init__(config)
        for module in (part for part in self.modules() if hasattr(part, "config")):
            module.config = config
        self.post_init()

    def generate(self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self.config.family.has_cache:  # or each step would give it the last token alone
            kwargs.pop("use_cache", None)
            if (generation_config := copy.deepcopy(generation_config)) is None:
                kwargs["use_cache"] = False
            else:
                generation_config.use_cache = False
        return super().generate(inputs, generation_config, *args, **kwargs)


class StatesMixin(Stock):
    """Goes before one of the author's models, and gives `hidden_states` whether or not that does."""

    def forward(self, **kwargs: Any) -> Any:
        if not kwargs.get("output_hidden_states", self.config.output_hidden_states):
            return super().forward(**kwargs)
        body = self.base_model
        depth_pass = kwargs.get("depth_pass") or body.new_pass(kwargs.get("exit_depth", len(body.decoder_layers)))
        depth_pass.keep = range(depth_pass.exit_depth + 1)
        outputs = super().forward(**kwargs | {"depth_pass": depth_pass, "output_hidden_states": False})
        *earlier, last = (depth_pass.states[depth] for depth in depth_pass.keep)
        outputs["hidden_states"] = (*earlier, body.normalize(last, depth_pass.exit_depth))
        return outputs


class CountingMixin(Stock):
    """Goes before the author's head, whose loss is a mean. Trainer wants its share of a step's tokens."""

    def forward(self, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        outputs = super().forward(**kwargs)
        if num_items_in_batch is not None and kwargs["labels"] is not None:
            count = (kwargs.get("shift_labels", kwargs["labels"][..., 1:]) != -100).sum().to(outputs.loss.device)
            outputs.loss = torch.where(count > 0, outputs.loss, 0) * (count / num_items_in_batch)
        return outputs
