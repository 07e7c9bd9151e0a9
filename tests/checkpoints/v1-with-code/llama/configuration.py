"""Tapered config classes: each stock config, plus widths, DWA and exits."""

import copy
import functools
import os
from typing import TYPE_CHECKING, Any, ClassVar

from huggingface_hub.dataclasses import strict

from .errors import TaperedError, check_count
from .families import Family, family_with_class
from .telescopic import check_sampler

if TYPE_CHECKING:
    # transformers finds the files to ship by reading relative imports. This one brings the model code with any config.
    from .modeling import model_class  # noqa: F401

FORMAT_VERSION = 1
MAX_WIDTH = 2**31 - 1

AUTO_CLASSES = {
    "AutoModel": "Model",
    "AutoModelForCausalLM": "ForCausalLM",
    "AutoModelForSequenceClassification": "ForSequenceClassification",
}

# The fields that a stock config lacks: their types and defaults.
_FIELDS: dict[str, tuple[Any, Any]] = {
    "dwa_dilation": (int | None, None),
    "dwa_period": (int | None, None),
    "exit_depth": (int | None, None),
    "depth_sampler": (str | list[int] | None, None),
    "depth_sampler_unused": (bool, False),
    "exit_lens": (bool, False),
    "tapered_format_version": (int, FORMAT_VERSION),
}


class TaperedConfigMixin:
    """What every tapered config adds to its stock family's.

    Args:
        intermediate_size: One MLP width for each layer. An int means the same width in all of them.
        dwa_dilation: DWA averages the states whose depths differ by a multiple of this. `None` means no DWA.
        dwa_period: DWA averages after every layer whose depth is a multiple of this. `None` means no DWA.
        exit_depth: How many layers run unless a call says otherwise. `None` means all.
        depth_sampler: `"uniform"`, `"log_uniform"` or a list of depths. Turns on the telescopic loss.
        depth_sampler_unused: Set when a conversion adds the sampler, and cleared by the first step that uses it.
        exit_lens: Whether each early exit has a linear map between the final norm and the head.
    """

    family: ClassVar[Family]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)  # type: ignore[misc]
        if self.intermediate_size is None:  # type: ignore[has-type]
            self.intermediate_size = getattr(self, self.family.width_field) or 4 * self.hidden_size
        self._name_own_code()
        self.validate_depth()

    @property
    def widths(self) -> list[int]:
        """The MLP width of each layer."""
        size = self.intermediate_size
        return [size] * self.num_hidden_layers if isinstance(size, int) else list(size)

    def validate_depth(self) -> None:
        """Check the tapered fields against each other. `@strict` also runs this before each save."""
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
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Checked first: the fields of a newer format could fail in ways that hide the cause.
        check_format_version(config_dict)
        return super().from_dict(config_dict, **kwargs)  # type: ignore[misc]

    def to_stock(self) -> Any:
        """The stock config with every MLP as wide as the widest here, and no tapered field."""
        fields = self.to_dict()
        for name in (*_FIELDS, "intermediate_size", "auto_map", "model_type", "architectures"):
            fields.pop(name, None)
        fields[self.family.width_field] = max(self.widths)
        return self.family.stock_config()(**copy.deepcopy(fields), attn_implementation=self._attn_implementation)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        self._name_own_code()
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]

    def _name_own_code(self) -> None:
        self.auto_map = {"AutoConfig": f"configuration.{self.family.class_name('Config')}"} | {
            auto_class: f"modeling.{self.family.class_name(suffix)}" for auto_class, suffix in AUTO_CLASSES.items()
        }


def check_format_version(config_dict: dict[str, Any]) -> None:
    version = check_count("tapered_format_version", config_dict.get("tapered_format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise TaperedError(
            f"This checkpoint has format version {version}, and this code reads up to version {FORMAT_VERSION}. "
            "Upgrade tapered-lm, or load the checkpoint with trust_remote_code=True where tapered is not imported."
        )


@functools.cache
def config_class(family: Family) -> Any:
    """The tapered subclass of a family's config."""
    stock = family.stock_config()
    fields = _FIELDS | {"intermediate_size": (int | list[int] | None, getattr(stock, "intermediate_size", None))}
    namespace = {
        "__module__": __name__,
        "__doc__": TaperedConfigMixin.__doc__,
        "__annotations__": {name: annotation for name, (annotation, _) in fields.items()},
        "_auto_class": "AutoConfig",  # makes every save copy the code
        "model_type": family.tapered_type,
        "family": family,
    } | {name: default for name, (_, default) in fields.items()}
    return strict(type(family.class_name("Config"), (TaperedConfigMixin, stock), namespace))


def __getattr__(name: str) -> Any:
    """Make `TaperedLlamaConfig` and its siblings on first use, where imports, pickle and `auto_map` look for them."""
    if family := family_with_class(name, "Config"):
        return config_class(family)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
