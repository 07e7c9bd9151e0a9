"""Tapered model classes: mixins over each stock family, whose attention, caches and kernels stay its own."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel
from transformers import initialization as init
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.utils import can_return_tuple

from .configuration import config_class
from .dwa import DepthWeightedAverage
from .errors import TaperedError, check_count
from .families import Family, family_with_class
from .layers import DepthPass, layer_class
from .lens import ExitLens
from .telescopic import LossWatch, can_draw, draw_depth

# The mixins sit in front of a stock class, and must not bring a second PreTrainedModel into its bases.
if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Stock
else:
    _Stock = object


class TaperedPreTrainedMixin(_Stock):
    """What the base model and the models with a head share."""

    argument_names: tuple[str, ...]  # of the stock `forward`, in order

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, DepthWeightedAverage | ExitLens):
            init.zeros_(module.offsets)
        else:
            super()._init_weights(module)

    def _initialize_weights(self, module: nn.Module, *_: Any) -> None:
        # For classes it does not know, transformers skips modules with no parameter of their own. GPT-2 scales its
        # output projections from such modules.
        super()._initialize_weights(module)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Do nothing: the config saves the code and the whole `auto_map`, even after FSDP has swapped this class."""

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {self.argument_names[index]: value for index, value in enumerate(args)} | kwargs


def _layerless(config: Any) -> Any:
    """A stock config from which a stock `__init__` builds everything but the layers."""
    stock = config.to_stock()
    stock.num_hidden_layers = 0
    return stock


class TaperedModelMixin(TaperedPreTrainedMixin):
    """A stock base model with a width for each layer, DWA, and an exit depth that each call may choose."""

    def __init__(self, config: Any) -> None:
        config.validate_depth()  # from_pretrained sets its overrides after the config has checked itself
        super().__init__(_layerless(config))
        config._attn_implementation = self.config._attn_implementation

        family, stock = config.family, config.to_stock()
        for index, width in enumerate(config.widths):
            layer_config = copy.copy(stock)
            setattr(layer_config, family.width_field, width)
            layer = layer_class(family.stock_layer(config, index))(layer_config, index)
            layer.depth = index + 1
            getattr(self, family.layers).append(layer)
        # From here on there is one config, as in a stock model, so that later changes to it reach every module.
        for module in self.modules():
            if hasattr(module, "config"):
                module.config = config

        layers = config.num_hidden_layers
        self.dwa = config.dwa_period and DepthWeightedAverage(layers, config.dwa_dilation, config.dwa_period)
        self.lens = ExitLens(layers, config.hidden_size) if config.exit_lens else None
        self.feeds_language_head = False
        self.post_init()

    @property
    def decoder_layers(self) -> nn.ModuleList:
        return getattr(self, self.config.family.layers)

    def resolve_depth(self, exit_depth: int | None) -> int:
        """The number of layers that a call with this `exit_depth` runs."""
        layers = len(self.decoder_layers)
        depth = self.config.exit_depth if exit_depth is None else exit_depth
        depth = layers if depth is None else check_count("exit_depth", depth, high=layers)
        # `assistant_early_exit` lowers this field while it drafts.
        return min(depth, self.config.num_hidden_layers)

    def new_pass(self, exit_depth: int | None = None, keep: Container[int] = ()) -> DepthPass:
        """State for one call, given as `depth_pass=`. Afterwards its `states` holds Y_k for each k in `keep`."""
        return DepthPass(self.resolve_depth(exit_depth), self.dwa, keep)

    def read_exit(self, state: torch.Tensor, depth: int) -> torch.Tensor:
        """What the head sees of Y_depth: the final norm, then the lens if there is one."""
        normed = self.normalize(state, depth)
        return normed if self.lens is None else self.lens(normed, depth)

    def normalize(self, state: torch.Tensor, depth: int) -> torch.Tensor:
        if hasattr(self, "normalize_at"):  # an adapter's, whose norm depends on the depth
            return self.normalize_at(state, depth)
        return getattr(self, self.config.family.final_norm)(state)

    @can_return_tuple
    def forward(
        self,
        *args: Any,
        exit_depth: int | None = None,
        depth_pass: DepthPass | None = None,
        loss_watch: LossWatch | bool = True,
        **kwargs: Any,
    ) -> Any:
        kwargs = self._by_name(args, kwargs)
        depth_pass = depth_pass or self.new_pass(exit_depth)
        depth = depth_pass.exit_depth
        _check_cache(kwargs.values(), depth)
        # The stock model records each layer's own output X_k. Callers are owed Y_k.
        report_averages = self.dwa is not None and kwargs.get("output_hidden_states", self.config.output_hidden_states)
        if report_averages:
            depth_pass.keep = range(depth + 1)

        outputs = super().forward(depth_pass=depth_pass, return_dict=True, **kwargs)

        if report_averages:
            *earlier, last = outputs.hidden_states
            averages = enumerate(earlier, start=depth - len(earlier))
            outputs.hidden_states = (*(None if x is None else depth_pass.states[k] for k, x in averages), last)
        if self.lens is not None and (self.training or depth < len(self.decoder_layers)):
            outputs.last_hidden_state = self.lens(outputs.last_hidden_state, depth)
        if loss_watch and self.training and self.feeds_language_head and self.config.depth_sampler is not None:
            (LossWatch() if loss_watch is True else loss_watch).watch_state(outputs.last_hidden_state)
        _mark_cache(outputs.values(), depth)
        return outputs


def _mark_cache(outputs: Any, depth: int) -> None:
    if not torch.compiler.is_compiling():
        for cache in outputs:
            if isinstance(cache, Cache):
                cache.filled_depth = depth


def _check_cache(arguments: Any, depth: int) -> None:
    """Refuse to run layers that skipped the cached tokens: they would attend to a past with holes in it."""
    if torch.compiler.is_compiling():
        return
    for cache in arguments:
        if isinstance(cache, Cache) and depth > getattr(cache, "filled_depth", depth) and cache.get_seq_length() > 0:
            raise TaperedError(
                f"This cache was filled to depth {cache.filled_depth}, so it cannot serve exit_depth={depth}. "
                "Keep one depth for a sequence, or start a new cache."
            )


class TaperedCausalLMMixin(TaperedPreTrainedMixin):
    """A stock causal language model on a tapered base model, with the telescopic loss."""

    def __init__(self, config: Any) -> None:
        # The stock `__init__` insists on a stock body. With no layers and on the meta device, that costs nothing.
        with torch.device("meta"):
            super().__init__(_layerless(config))
        self.config = config
        setattr(self, self.base_model_prefix, model_class(config.family, "Model")(config))
        self.base_model.feeds_language_head = True
        self.set_output_embeddings(nn.Linear(config.hidden_size, config.vocab_size, bias=False))
        self.post_init()

    def _get_name(self) -> str:
        # Trainer's label smoothing shifts the labels only for the names it knows as causal language models.
        return self.config.family.stock_causal_lm().__name__

    def head_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits for a `last_hidden_state`, with the family's scaling or capping."""
        return self.config.family.scale_logits(self.get_output_embeddings()(hidden), self.config)

    def exit_logits(self, state: torch.Tensor, depth: int) -> torch.Tensor:
        """The logits of the exit that reads `state`, which is Y_depth."""
        return self.head_logits(self.base_model.read_exit(state, depth))

    @can_return_tuple
    def forward(self, *args: Any, exit_depth: int | None = None, **kwargs: Any) -> Any:
        kwargs = self._by_name(args, kwargs)
        body, sampler = self.base_model, self.config.depth_sampler
        depth = body.resolve_depth(exit_depth)
        if not self.training and not torch.compiler.is_compiling():
            self.warn_if_untrained(depth)
        # `loss_watch=False` is how a caller says that it adds the exit's term itself.
        if not self.training or sampler is None or kwargs.get("labels") is None or "loss_watch" in kwargs:
            return super().forward(exit_depth=depth, return_dict=True, **kwargs)

        # The full pass already holds the prefix, so the sampled exit costs one more head and no more layers.
        sampled, watch = draw_depth(sampler, depth), LossWatch()
        if self.config.depth_sampler_unused:
            self.config.depth_sampler_unused = False
        depth_pass = body.new_pass(depth, keep=(sampled,))
        outputs = super().forward(depth_pass=depth_pass, loss_watch=watch, return_dict=True, **kwargs)
        exit_logits = self.exit_logits(depth_pass.states[sampled], sampled)
        outputs.loss = outputs.loss + self.loss_function(exit_logits, vocab_size=self.config.vocab_size, **kwargs)
        watch.watch_loss(outputs.loss)
        return outputs

    def warn_if_untrained(self, depth: int) -> None:
        """Warn, once for each model, of an exit that has no lens and that no depth sampler has trained."""
        config = self.config
        is_early = depth < len(self.base_model.decoder_layers)
        is_trained = can_draw(config.depth_sampler, depth) and not config.depth_sampler_unused
        if is_early and not (config.exit_lens or is_trained or "_warned" in vars(self)):
            self._warned = True
            warnings.warn(
                f"The exit at depth {depth} was neither trained nor fitted, so it may predict worse than a guess. "
                "Fit the exits with `tapered convert --schedule keep --exit-lens`, or train them with "
                "depth_sampler set (`tapered train --depth-sampler uniform`).",
                stacklevel=1,
            )


class TaperedSequenceClassificationMixin(TaperedPreTrainedMixin):
    """A classifier on the last token's state at the exit depth."""

    def __init__(self, config: Any) -> None:
        PreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        setattr(self, self.base_model_prefix, model_class(config.family, "Model")(config))
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()


def _with_stock_signature(forward: Callable[..., Any], stock_forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` under the stock signature plus `exit_depth`. Trainer and `generate` drop what a signature omits."""

    def named_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, *args, **kwargs)

    signature = inspect.signature(stock_forward)
    *named, var_keyword = signature.parameters.values()
    exit_depth = inspect.Parameter("exit_depth", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=int | None)
    named_forward.__signature__ = signature.replace(parameters=[*named, exit_depth, var_keyword])  # type: ignore[attr-defined]
    named_forward.__name__, named_forward.__doc__ = "forward", stock_forward.__doc__
    return named_forward


_MIXINS: dict[str, Any] = {
    "Model": TaperedModelMixin,
    "ForCausalLM": TaperedCausalLMMixin,
    "ForSequenceClassification": TaperedSequenceClassificationMixin,
}


@functools.cache
def model_class(family: Family, suffix: str) -> Any:
    """A family's tapered class of one kind: "Model", "ForCausalLM" or "ForSequenceClassification"."""
    body, mixin, name = family.stock_model(), _MIXINS[suffix], family.class_name(suffix)
    pretrained = next(base for base in body.__mro__ if base.__name__.endswith("PreTrainedModel"))
    stock = {
        "Model": (body,),
        "ForCausalLM": (family.stock_causal_lm(),),
        "ForSequenceClassification": (GenericForSequenceClassification, pretrained),
    }[suffix]
    namespace = {
        "__module__": __name__,
        "__doc__": mixin.__doc__,
        "config_class": config_class(family),
        "base_model_prefix": body.base_model_prefix,
        "argument_names": tuple(inspect.signature(stock[0].forward).parameters)[1:],
        "forward": _with_stock_signature(getattr(mixin, "forward", stock[0].forward), stock[0].forward),
    }
    # Some families store a weight under another name than the module's. Files keep the stock name.
    if renamings := get_checkpoint_conversion_mapping(stock[0].__name__):
        register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    return type(name, (mixin, *stock), namespace)


def __getattr__(name: str) -> Any:
    """Make `TaperedLlamaModel` and its siblings on first use, where imports, pickle and `auto_map` look for them."""
    for suffix in _MIXINS:
        if family := family_with_class(name, suffix):
            return model_class(family, suffix)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
