"""Reads stock and tapered checkpoints with this package's classes. A checkpoint's own code never runs."""

import contextlib
import copy
import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from ..aliases import Config, Model, Name, Tokenizer
from ..configuration.families import FAMILIES, family_of, model_class
from ..configuration.tapering import as_tapered_config
from ..errors import TaperedError, check_count, first_line
from ..modeling.configuration_tapered import check_format_version


def read_config(name: Name) -> PreTrainedConfig:
    """The config of a folder or Hub repository, once it is known to describe a model that can be tapered."""
    if not isinstance(name, str | os.PathLike):
        raise TaperedError(f"This takes a folder or a Hub name, not a {type(name).__name__}. Save the model first.")
    if not os.path.exists(name) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
        raise TaperedError(f"There is no folder {str(name)!r}. Give a checkpoint's folder or its Hub name.")
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise TaperedError(f"{name} has no config.json. Give a folder written by save_pretrained.")
    try:
        config = AutoConfig.from_pretrained(str(name), trust_remote_code=False)
    except (OSError, ValueError, TypeError, StrictDataclassError) as error:
        with contextlib.suppress(OSError, TypeError):  # the fields may show a plainer cause
            check_supported(PreTrainedConfig.get_config_dict(str(name))[0])
        if isinstance(error, StrictDataclassError):
            raise TaperedError(f"The config of {name} is invalid: {error.__cause__} Correct config.json.") from error
        raise TaperedError(f"Cannot read the config of {name}: {first_line(error)} Check the name.") from error
    check_supported(config.to_dict())
    return config


def chosen_depth(config: Config, depth: object) -> int:
    """`depth` if the model has it, or with `None` the model's own."""
    if depth is None:
        return getattr(config, "exit_depth", None) or config.num_hidden_layers
    return check_count("depth", depth, high=config.num_hidden_layers)


def check_supported(fields: dict[str, Any]) -> None:
    model_type = str(fields.get("model_type"))
    own_classes = {str(path).rpartition(".")[2] for path in (fields.get("auto_map") or {}).values()}
    if own_classes and not model_type.startswith("tapered_"):
        # Some stock checkpoints still ship the code that transformers has since adopted under the same names.
        is_adopted = model_type in FAMILIES and all(hasattr(transformers, name) for name in own_classes)
        if not is_adopted:
            raise TaperedError(
                "This checkpoint needs its own code (auto_map in config.json), which tapered never runs. "
                "Use a checkpoint that stock transformers loads without trust_remote_code."
            )
    if fields.get("quantization_config"):
        raise TaperedError("This checkpoint is quantised. Use the original weights, and quantise the result.")
    family_of(fields)
    check_format_version(fields)


def load_tokenizer(name: Name, config: PreTrainedConfig | None = None) -> Tokenizer:
    problem = f"Cannot load a tokenizer from {name}"
    if not has_tokenizer(name):
        raise TaperedError(f"{problem}: it has no tokenizer files. Save the model's tokenizer there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(name), config=config, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises plain Exception
        raise TaperedError(f"{problem}: {first_line(error)} Save the model's tokenizer there.") from error
    # With no files to read, transformers makes an empty tokenizer of the family's class.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise TaperedError(f"{problem}: it has no vocabulary. Save the model's tokenizer there.")
    return tokenizer


def find_tokenizer(name: Name) -> Tokenizer | None:
    """The checkpoint's tokenizer, or `None` for a folder that was saved without one."""
    return load_tokenizer(name) if has_tokenizer(name) else None


def has_tokenizer(name: Name) -> bool:
    return not os.path.exists(name) or any(any(Path(name).glob(files)) for files in ("tokenizer*", "vocab*"))


def load_model(name: Name, dtype: torch.dtype | None = None, config: PreTrainedConfig | None = None) -> Model:
    """A causal language model of the tapered class, whether or not the checkpoint is tapered.

    In the checkpoint's own dtype, the weights stay memory-mapped from their files and take no memory of their own.
    """
    config, fix = config or read_config(name), "Download or save the checkpoint again."
    try:
        with quiet():
            model, report = AutoModelForCausalLM.from_pretrained(
                str(name),
                config=config,
                dtype=dtype or "auto",
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # reported below, in fewer words
            )
    except Exception as error:  # safetensors, pickle, zip and the Hub each have their own
        raise TaperedError(f"The weights of {name} are missing or truncated: {first_line(error)} {fix}") from error
    if faulty := sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"]):
        raise TaperedError(f"{len(faulty)} weights of {name} are missing or misshapen, such as {faulty[0]}. {fix}")
    if unused := sorted(report["unexpected_keys"]):
        warnings.warn(f"{len(unused)} tensors of {name} have no place in the model, such as {unused[0]}.", stacklevel=2)
    return rebuild(model, as_tapered_config(model.config))


def rebuild(model: PreTrainedModel, config: Config, changed: dict[str, torch.Tensor] | None = None) -> Model:
    """A model for `config` that shares the storage of `model`'s weights, apart from those in `changed`."""
    weights = model.state_dict() | unscaled_weights(model) | (changed or {})
    if changes_dwa(model, config):
        del weights[f"{model.base_model_prefix}.dwa.offsets"]
    return load_weights(model_class(config.family, "ForCausalLM"), config, weights, like=model)


def unscaled_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The true values of the weights that a stock RWKV has divided in place."""
    if not getattr(model.base_model, "layers_are_rescaled", False) or (every := model.config.rescale_every) <= 0:
        return {}
    return {
        f"rwkv.blocks.{index}.{name}": block.get_parameter(name).detach() * 2 ** (index // every)
        for index, block in enumerate(model.rwkv.blocks)
        for name in ("attention.output.weight", "feed_forward.value.weight")
    }


def load_weights(cls: type[Model], config: Config, weights: dict[str, torch.Tensor], like: Model) -> Model:
    """A `cls` that holds these very tensors, with the dtype, name and generation config of the model `like`."""
    with quiet():
        model = cls.from_pretrained(None, config=config, state_dict=weights, dtype=like.dtype)
    model.generation_config = copy.deepcopy(like.generation_config)
    model.name_or_path = model.config.name_or_path = like.name_or_path
    return model


def changes_dwa(model: Model, config: Config) -> bool:
    """Whether `config` drops or alters the model's DWA, which is refused if that has been trained."""
    dwa = getattr(model.base_model, "dwa", None)
    if dwa is None or (dwa.dilation, dwa.period) == (config.dwa_dilation, config.dwa_period):
        return False
    if dwa.offsets.any():
        raise TaperedError(f"The source has trained DWA weights for {dwa.dilation}x{dwa.period}. Drop --dwa.")
    return True


def fingerprint(model: Model) -> str:
    """Tells one model's weights from another's, by the start of each tensor."""
    starts = (weight.detach().flatten()[:64].float().numpy().tobytes() for weight in model.parameters())
    return hashlib.sha256(b"".join(starts)).hexdigest()


def own_weights(model: Model) -> Model:
    """Give `model` its own copy of weights that it shares with a file or another model."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' notices and bars, where what they would say is handled here or is only noise."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)
