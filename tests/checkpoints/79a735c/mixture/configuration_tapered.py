"""What a tapered config adds to its stock one: widths, DWA and exits."""

import copy
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, ClassVar

import torch
import transformers
from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig, PreTrainedModel

Stock: Any = object  # a mixin sits in front of a stock class, and must not bring a second base of its own
FORMAT_VERSION = 1
MAX_WIDTH = 2**31 - 1
HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
AUTO_CLASSES = {"AutoModel": "Model"} | {f"AutoModel{head}": head for head in HEADS}


class TaperedError(ValueError):
    """A problem the user can fix. The message names the cause and the fix."""


def check_count(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int if it is a whole number within the bounds."""
    count = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if count is not None and count >= low and (high is None or count <= high):
        return count
    allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise TaperedError(f"{name} is {value!r}. Give a whole number {allowed}.")


@dataclass
class Family:
    """What sets one stock decoder apart. The defaults describe Llama."""

    model_type: str
    prefix: str  # of the stock config and base model: "Llama" for LlamaConfig and LlamaModel
    mlp: Any = None  # only conversion needs its layout, so the package fills it in
    layers: str = "layers"
    final_norm: str = "norm"
    width_field: str = "intermediate_size"
    layer_class: Callable[[PreTrainedConfig, int], str] | None = None  # by index; None means "<prefix>DecoderLayer"
    scale_logits: Callable[[torch.Tensor, PreTrainedConfig], torch.Tensor] = lambda logits, config: logits

    def __set_name__(self, config_class: type, _: str) -> None:
        self.module = sys.modules[config_class.__module__]

    def class_name(self, suffix: str) -> str:
        return f"Tapered{self.prefix}{suffix}"

    def own_class(self, suffix: str) -> Any:
        """The class of one kind, such as "Config" or "ForCausalLM", or `None` if the family has none."""
        return getattr(self.module, self.class_name(suffix), None)

    def stock_config(self) -> type[PreTrainedConfig]:
        return transformers.CONFIG_MAPPING[self.model_type]

    def stock_model(self) -> type[PreTrainedModel]:
        return transformers.MODEL_MAPPING[self.stock_config()]


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class TaperedConfigMixin(Stock):
    """What every tapered config adds to its stock family's."""

    family: ClassVar[Family]
    intermediate_size: int | list[int] | None = None  # an MLP width for each layer, or one for all
    dwa_dilation: int | None = None  # DWA averages the states whose depths differ by a multiple of this,
    dwa_period: int | None = None  # after every layer whose depth is a multiple of this. None means no DWA
    exit_depth: int | None = None  # the layers that run unless a call says otherwise. None means all
    depth_sampler: str | list[int] | None = None  # "uniform", "log_uniform" or depths: turns on the telescopic loss
    depth_sampler_unused: bool = False  # set when a conversion adds the sampler, until a step uses it
    exit_lens: bool = False  # whether each early exit has a linear map between the final norm and the head
    tapered_format_version: int = FORMAT_VERSION

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "family" in vars(cls):
            cls.model_type = f"tapered_{cls.family.model_type}"
            cls.register_for_auto_class()  # makes every save copy the family's module, and all that it imports
            strict(cls)

    def __post_init__(self, **kwargs: Any) -> None:
        if self.intermediate_size is None:
            own, stock = (getattr(c, self.family.width_field) for c in (self, self.family.stock_config()))
            self.intermediate_size = own or stock or 4 * (kwargs.get("hidden_size") or self.hidden_size)
        super().__post_init__(**kwargs)
        self._name_own_code()
        self.validate_depth()

    @property
    def widths(self) -> list[int]:
        """The MLP width of each layer."""
        size = self.intermediate_size
        return [size] * self.num_hidden_layers if isinstance(size, int) else list(size or ())

    def validate_depth(self) -> None:
        """Check the tapered fields against each other. `strict` also runs this before each save."""
        layers = check_count("num_hidden_layers", self.num_hidden_layers)
        if len(self.widths) != layers:
            raise TaperedError(f"There are {len(self.widths)} widths for {layers} layers. Give one for each layer.")
        for index, width in enumerate(self.widths):
            check_count(f"The width of layer {index}", width, high=MAX_WIDTH)
        if self.dwa_dilation is not None or self.dwa_period is not None:
            check_count("dwa_dilation", self.dwa_dilation)
            check_count("dwa_period", self.dwa_period)
        if self.exit_depth is not None:
            check_count("exit_depth", self.exit_depth, high=layers)
        check_sampler(self.depth_sampler, layers)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        check_format_version(config_dict)  # first: a newer format's fields could fail in ways that hide the cause
        return super().from_dict(config_dict, **kwargs)

    def to_stock(self) -> PreTrainedConfig:
        """The stock config with every MLP as wide as the widest here, and no tapered field."""
        ours = {"auto_map", "model_type", "architectures", *(field.name for field in fields(TaperedConfigMixin))}
        settings = {name: copy.deepcopy(value) for name, value in self.to_dict().items() if name not in ours}
        settings |= {self.family.width_field: max(self.widths), "problem_type": None}
        stock = self.family.stock_config()(**settings, attn_implementation=self._attn_implementation)
        stock.problem_type = self.problem_type  # as on this config, a value that was set later is not checked
        return stock

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        self._name_own_code()
        super().save_pretrained(save_directory, *args, **kwargs)

    def _name_own_code(self) -> None:
        family, kinds = self.family, {"AutoConfig": "Config"} | AUTO_CLASSES
        file = family.module.__name__.rpartition(".")[2]
        self.auto_map = {auto: f"{file}.{family.class_name(k)}" for auto, k in kinds.items() if family.own_class(k)}


def check_sampler(sampler: str | list[int] | None, layers: int) -> None:
    if isinstance(sampler, list) and sampler:
        for depth in sampler:
            check_count("A depth in depth_sampler", depth, high=layers)
    elif sampler not in (None, "uniform", "log_uniform"):
        raise TaperedError(f"depth_sampler is {sampler!r}. Give uniform, log_uniform or a list of depths.")


def check_format_version(config_dict: dict[str, Any]) -> None:
    version = check_count("tapered_format_version", config_dict.get("tapered_format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        fix = "Upgrade tapered-lm, or load it with trust_remote_code=True where tapered is not imported."
        raise TaperedError(f"This checkpoint has format version {version}, and this code reads {FORMAT_VERSION}. {fix}")
