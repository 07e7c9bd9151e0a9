"""The tapered base model: a mixin over a stock one, whose attention, caches and kernels stay its own."""

import copy
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers import initialization as init
from transformers.dynamic_module_utils import init_hf_modules
from transformers.utils import ModelOutput

from .configuration_tapered import Stock, TaperedConfigMixin, TaperedError, check_count
from .dwa_tapered import DepthWeightedAverage
from .lens_tapered import ExitLens
from .telescopic_tapered import LossWatch


class DepthPass:
    """The state of one forward pass. It travels as a keyword argument, so concurrent calls share nothing."""

    def __init__(self, exit_depth: int, dwa: DepthWeightedAverage | None = None, keep: Container[int] = ()) -> None:
        self.exit_depth, self.dwa, self.keep = exit_depth, dwa, keep
        self.history = None if dwa is None else dwa.new_history(exit_depth)
        self.states: dict[int, Tensor] = {}  # Y_k, for each depth k in `keep`

    def run(self, depth: int, layer: Callable[..., Tensor], state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Turn Y_(depth - 1) into Y_depth, or pass it on untouched past the exit."""
        if depth > self.exit_depth:
            return state
        return self.advance(depth, layer(self.advance(0, state) if depth == 1 else state, *args, **kwargs))

    def advance(self, depth: int, state: Tensor) -> Tensor:
        """Turn X_depth into Y_depth."""
        if self.dwa is not None and self.history is not None and self.history.needs(depth):
            state = self.dwa(state, depth, self.history)
        if depth in self.keep:
            self.states[depth] = state
        return state


class TaperedLayerMixin(Stock):
    """Hands a layer's call to the `DepthPass`, outside gradient checkpointing, so the history is written once.
    A subclass keeps the stock layer's name, by which `device_map` and FSDP find layers."""

    def __call__(self, *args: Any, depth_pass: DepthPass | None = None, **kwargs: Any) -> Tensor:
        call = super().__call__
        return call(*args, **kwargs) if depth_pass is None else depth_pass.run(self.depth, call, *args, **kwargs)


class _FindRemoteCode:
    def __reduce__(self) -> tuple[Any, ...]:
        return init_hf_modules, ()


class _RemoteCall(functools.partial):
    """A call on a class of remote code. Unpickling it first puts transformers' cache of such code on the path."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_FindRemoteCode(), functools.partial(self.func, *self.args)), 1)


class TaperedPreTrainedMixin(Stock):
    """What the base model and the models with a head share. A class takes the config that its module defines."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "config_class") and not issubclass(cls.config_class, TaperedConfigMixin):
            defined = vars(sys.modules[cls.__module__]).values()
            cls.config_class = next(c for c in defined if isinstance(c, type) and "family" in vars(c))
            body = cls.config_class.family.stock_model()
            cls.base_model_prefix = body.base_model_prefix  # some stock heads differ, and cannot load the others' files
            cls.cache_name = "cache" if "cache" in inspect.signature(body.forward).parameters else "past_key_values"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not type(self).__module__.startswith("transformers_modules."):
            return super().__reduce_ex__(protocol)
        return _RemoteCall(object.__new__, type(self)), (), self.__getstate__()

    def _init_weights(self, module: nn.Module) -> None:
        is_ours = isinstance(module, DepthWeightedAverage | ExitLens)
        init.zeros_(module.offsets) if is_ours else super()._init_weights(module)

    def _initialize_weights(self, module: nn.Module, *_: bool) -> None:
        # Told that the code is custom, transformers skips the modules from which GPT-2 scales its output projections.
        super()._initialize_weights(module)

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type = "AutoModel") -> None:
        """Do nothing: the config saves the code and the whole `auto_map`, even after FSDP has swapped this class."""

    def _as_asked(self, outputs: ModelOutput, return_dict: bool | None) -> ModelOutput | tuple[Any, ...]:
        return outputs if (self.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()


def layerless(config: TaperedConfigMixin) -> PreTrainedConfig:
    """A stock config from which a stock `__init__` builds everything but the layers."""
    (stock := config.to_stock()).num_hidden_layers = 0
    return stock


class TaperedModelMixin(TaperedPreTrainedMixin):
    """A stock base model with a width for each layer, DWA, and an exit depth that each call may choose."""

    def __init__(self, config: TaperedConfigMixin) -> None:
        config.validate_depth()  # from_pretrained sets its overrides after the config has checked itself
        self.build_layers(config)
        config._attn_implementation = self.config._attn_implementation
        for module in (part for part in self.modules() if hasattr(part, "config")):
            module.config = config  # one, as in a stock model, so that later changes reach every module
        for depth, layer in enumerate(getattr(self, config.family.layers), 1):
            layer.depth = depth
        self.built_depth = layers = config.num_hidden_layers
        dilation, period = config.dwa_dilation, config.dwa_period
        self.dwa = DepthWeightedAverage(layers, dilation, period) if dilation and period else None
        self.lens = ExitLens(layers, config.hidden_size) if config.exit_lens else None
        self.feeds_language_head = True  # as far as it knows: it may be put inside any model
        self.post_init()

    def build_layers(self, config: TaperedConfigMixin) -> None:
        super().__init__(layerless(config))
        family, stock = config.family, config.to_stock()
        stock._attn_implementation = self.config._attn_implementation
        for index, width in enumerate(config.widths):
            setattr(layer_config := copy.copy(stock), family.width_field, width)
            name = family.layer_class(config, index) if family.layer_class else f"{family.prefix}DecoderLayer"
            getattr(self, family.layers).append(getattr(family.module, name)(layer_config, index))

    @property
    def decoder_layers(self) -> nn.ModuleList:
        return getattr(self, self.config.family.layers)

    def resolve_depth(self, exit_depth: int | None) -> int:
        """The number of layers that a call with this `exit_depth` runs."""
        layers, depth = len(self.decoder_layers), self.config.exit_depth if exit_depth is None else exit_depth
        depth = layers if depth is None else check_count("exit_depth", depth, high=layers)
        # `assistant_early_exit` lowers this field while it drafts.
        return min(depth, self.config.num_hidden_layers) if layers == self.built_depth else depth

    def new_pass(self, exit_depth: int | None = None, keep: Container[int] = ()) -> DepthPass:
        """State for one call, given as `depth_pass=`. Afterwards its `states` holds Y_k for each k in `keep`."""
        layers, depths = self.decoder_layers, list(range(1, len(self.decoder_layers) + 1))
        if [getattr(layer, "depth", None) for layer in layers] != depths or len(layers) != self.built_depth:
            if self.dwa is not None or self.lens is not None:
                raise TaperedError("DWA and the lens belong to the layers as they were built. Undo the edit to them.")
            for depth, layer in zip(depths, layers, strict=True):
                for module in (part for part in layer.modules() if isinstance(part, TaperedLayerMixin)):  # if wrapped
                    module.depth = depth
            if [getattr(layer, "depth", None) for layer in layers] != depths:
                raise TaperedError("An exit needs each layer to be this model's kind, and listed once. Use deepcopy.")
        return DepthPass(self.resolve_depth(exit_depth), self.dwa, keep)

    def read_exit(self, state: Tensor, depth: int) -> Tensor:
        """What the head sees of Y_depth: the final norm, then the lens if there is one."""
        return self.normalize(state, depth) if self.lens is None else self.lens(self.normalize(state, depth), depth)

    def normalize(self, state: Tensor, depth: int) -> Tensor:
        return getattr(self, self.config.family.final_norm)(state)

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, position_ids: Tensor | None = None,
        cache: Cache | None = None, inputs_embeds: Tensor | None = None, use_cache: bool | None = None, *,
        past_key_values: Cache | None = None, exit_depth: int | None = None, depth_pass: DepthPass | None = None,
        loss_watch: LossWatch | bool = True, return_dict: bool | None = None, **kwargs: Any,
    ) -> ModelOutput | tuple[Any, ...]:  # fmt: skip
        """The stock call, up to `exit_depth`. `cache` and `past_key_values` are two names for one thing."""
        kwargs[self.cache_name] = cache = past_key_values if cache is None else cache
        layers = len(self.decoder_layers)  # continuous batching sizes its cache by a probe, which must reach them all
        depth = layers if hasattr(cache, "hooked") else self.resolve_depth(exit_depth)
        if depth_pass is None and (depth < layers or self.dwa is not None or self.lens is not None):
            depth_pass = self.new_pass(depth)
        if depth_pass is not None:
            kwargs["depth_pass"], depth = depth_pass, depth_pass.exit_depth
            if self.dwa is not None and kwargs.get("output_hidden_states", self.config.output_hidden_states):
                depth_pass.keep = range(depth + 1)
        is_eager = not torch.compiler.is_compiling()
        # Deeper layers skipped the cached tokens, and would attend to a past with holes in it.
        if is_eager and cache is not None and depth > getattr(cache, "filled_depth", depth) and cache.get_seq_length():
            fix = "Keep one depth for a sequence, or start a new cache."
            raise TaperedError(f"This cache was filled to depth {cache.filled_depth}, not to depth {depth}. {fix}")
        outputs = super().forward(
            input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, inputs_embeds=inputs_embeds,
            use_cache=use_cache, return_dict=True, **kwargs,
        )  # fmt: skip
        if self.dwa is not None and depth_pass is not None and outputs.hidden_states:
            *earlier, last = outputs.hidden_states  # each layer's own output X_k, where callers are owed Y_k
            averages = enumerate(earlier, start=depth - len(earlier))
            outputs.hidden_states = (*(None if x is None else depth_pass.states[k] for k, x in averages), last)
        if self.lens is not None and (self.training or depth < layers):
            outputs.last_hidden_state = self.lens(outputs.last_hidden_state, depth)
        if loss_watch and self.training and self.feeds_language_head and self.config.depth_sampler is not None:
            (LossWatch() if loss_watch is True else loss_watch).watch_state(outputs.last_hidden_state)
        if is_eager and (cache := outputs.get(self.cache_name)) is not None:
            cache.filled_depth = depth
        return self._as_asked(outputs, return_dict)
