"""For a family whose parts were found by running it. The stock model builds itself, and its MLPs are then resized."""

import copy
from collections.abc import Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_tapered import Family, Stock, TaperedConfigMixin, TaperedError
from .heads_tapered import kept_states
from .modeling_tapered import DepthPass, TaperedLayerMixin, TaperedModelMixin

_asked: ContextVar[dict[str, Any] | None] = ContextVar("asked", default=None)
_running: ContextVar[DepthPass | None] = ContextVar("running", default=None)


@dataclass
class DetectedFamily(Family):
    stock_body: Any = None
    mlp_name: str = "mlp"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # the last leads out of the neurons

    def stock_model(self) -> Any:
        return self.stock_body

    def tapered_layer(self, kind: type) -> type:
        return getattr(self.module, kind.__name__)

    def width_of(self, layer: nn.Module) -> int:
        mlp = getattr(layer, self.mlp_name)
        weight = mlp.experts.down_proj if hasattr(mlp, "experts") else getattr(mlp, self.projections[-1]).weight
        return weight.shape[-1]

    def resize(self, layer: nn.Module, width: int) -> list[nn.Module]:
        """Give the routed experts, or else the MLP, blank weights of this width. Returns the modules that hold them."""
        mlp, old = getattr(layer, self.mlp_name), self.width_of(layer)

        def blank(module: Any, name: str, axis: int) -> None:
            shape = list(getattr(module, name).shape)
            shape[axis] = shape[axis] // old * width
            setattr(module, name, nn.Parameter(getattr(module, name).new_empty(shape)))

        if hasattr(mlp, "experts"):
            blank(mlp.experts, "gate_up_proj", 1)
            blank(mlp.experts, "down_proj", 2)
            mlp.experts.intermediate_dim = width
            return [mlp.experts]
        linears = [getattr(mlp, name) for name in self.projections]
        for linear in linears:
            blank(linear, "weight", int(linear is linears[-1]))
            if linear.bias is not None and linear is not linears[-1]:
                blank(linear, "bias", 0)
            linear.out_features, linear.in_features = linear.weight.shape
        return linears


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class DetectedConfigMixin(TaperedConfigMixin):
    stock_intermediate_size: int | list[int] | None = None  # the source's, which may size other parts too

    def __post_init__(self, **kwargs: Any) -> None:
        self.intermediate_size = self.intermediate_size or 4 * (kwargs.get("hidden_size") or self.hidden_size)
        super().__post_init__(**kwargs)

    def to_stock(self) -> PreTrainedConfig:
        """The source's config, with its own widths."""
        ours = {"auto_map", "model_type", "architectures", *(field.name for field in fields(DetectedConfigMixin))}
        settings = {name: copy.deepcopy(value) for name, value in self.to_dict().items() if name not in ours}
        if self.stock_intermediate_size is not None:
            settings["intermediate_size"] = self.stock_intermediate_size
        return self.family.stock_config()(**settings, attn_implementation=self._attn_implementation)


class DetectedModelMixin(TaperedModelMixin):
    def build_layers(self, config: Any) -> None:
        super(TaperedModelMixin, self).__init__(config.to_stock())
        self.resize_layers(config)

    def resize_layers(self, config: Any) -> None:
        family, config._experts_implementation = config.family, self.config._experts_implementation
        if any(size % 8 for size in (*config.widths, config.hidden_size)):  # the grouped kernel needs whole blocks
            config._experts_implementation = "eager"
        for layer, width in zip(getattr(self, family.layers), config.widths, strict=True):
            layer.__class__ = family.tapered_layer(type(layer))
            for module in family.resize(layer, width) if width != family.width_of(layer) else ():
                self._init_weights(module)

    def new_pass(self, exit_depth: int | None = None, keep: Container[int] = ()) -> DepthPass:
        if self.training and (self.dwa is not None or keep) and getattr(self.config, "layerdrop", 0):
            raise TaperedError("DWA and the telescopic loss need every layer to run. Set the config's layerdrop to 0.")
        return super().new_pass(exit_depth, keep)


class OlderHeadMixin(Stock):
    """Goes before a stock head that may pass no keyword arguments on to its base model."""

    def forward(self, **kwargs: Any) -> Any:
        token = _asked.set(
            {name: kwargs.pop(name) for name in kwargs.keys() & {"exit_depth", "depth_pass", "loss_watch"}}
        )
        try:
            return super().forward(**kwargs)
        finally:
            _asked.reset(token)


class OlderModelMixin(Stock):
    """Goes before a stock model that passes no keyword arguments on to its layers, or whose layers return tuples."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **(_asked.get() or {}) | kwargs)

    def forward(self, depth_pass: DepthPass | None = None, **kwargs: Any) -> Any:
        token = _running.set(depth_pass)
        try:
            outputs = super().forward(**kwargs)
        finally:
            _running.reset(token)
        if depth_pass is not None and (states := outputs.get("hidden_states")):  # it may list the skipped layers too
            outputs.hidden_states = (*states[: depth_pass.exit_depth], states[-1])
        if depth_pass is not None and outputs.get("attentions"):
            outputs.attentions = outputs.attentions[: depth_pass.exit_depth]
        return outputs


class OlderLayerMixin(TaperedLayerMixin):
    returned: ClassVar[int] = 0  # the length of the tuple that a layer returns, if it does

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, rest = super(TaperedLayerMixin, self).__call__, [None] * (self.returned - 1)
        if not args:
            args = (kwargs.pop("hidden_states"),)
        if (depth_pass := _running.get()) is None:
            return call(*args, **kwargs)

        def state_only(*args: Any, **kwargs: Any) -> Tensor:
            state, *rest[:] = call(*args, **kwargs) if self.returned else (call(*args, **kwargs),)
            return state

        state = depth_pass.run(self.depth, state_only, *args, **kwargs)
        return (state, *rest) if self.returned else state


class PlainCausalLM(Stock):
    """A language-model head, for a decoder that transformers has only as a part of a multimodal model."""

    body: Callable[[PreTrainedConfig], nn.Module]
    memory_name = fields(CausalLMOutputWithPast)[2].name  # it differs between versions of transformers
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.model, self.lm_head = type(self).body(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self, input_ids: Tensor | None = None, labels: Tensor | None = None, logits_to_keep: Any = 0, **given: Any
    ) -> Any:
        outputs = self.model(input_ids=input_ids, **given)
        logits = self.lm_head(kept_states(outputs.last_hidden_state, logits_to_keep))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **given)
        kept = {name: outputs.get(name) for name in (self.memory_name, "hidden_states", "attentions")}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **kept)
