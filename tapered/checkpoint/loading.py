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
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from ..configuration import check_format_version
from ..errors import TaperedError, check_count, first_line
from ..families import FAMILIES, family_of
from ..modeling import model_class
from ..tapering import as_tapered_config

Name = str | os.PathLike[str]


def read_config(name: Name) -> Any:
    """The config of a folder or Hub repository, once it is known to describe a model that can be tapered."""
    if not isinstance(name, str | os.PathLike):
        raise TaperedError(f"This takes a folder or a Hub name, not a {type(name).__name__}. Save the model first.")
    if not os.path.exists(name) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
        raise TaperedError(f"There is no folder {str(name)!r}. Give a checkpoint's folder or its Hub name.")
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise TaperedError(f"{name} has no config.json. Give a folder written by save_pretrained.")
    try:
        fields, _ = PreTrainedConfig.get_config_dict(str(name))
    except (OSError, ValueError, TypeError) as error:
        raise TaperedError(f"Cannot read the config of {name}: {first_line(error)} Check the name.") from error
    check_supported(fields)
    try:
        return AutoConfig.from_pretrained(str(name), trust_remote_code=False)
    except StrictDataclassError as error:
        raise TaperedError(f"The config of {name} is invalid: {error.__cause__} Correct config.json.") from error


def chosen_depth(config: Any, depth: object) -> int:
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


def load_tokenizer(name: Name) -> Any:
    problem = f"Cannot load a tokenizer from {name}"
    if _has_no_tokenizer(name):
        raise TaperedError(f"{problem}: it has no tokenizer files. Save the model's tokenizer there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(name), trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises plain Exception
        raise TaperedError(f"{problem}: {first_line(error)} Save the model's tokenizer there.") from error
    # With no files to read, transformers makes an empty tokenizer of the family's class.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise TaperedError(f"{problem}: it has no vocabulary. Save the model's tokenizer there.")
    return tokenizer


def find_tokenizer(name: Name) -> Any:
    """The checkpoint's tokenizer, or `None` for a folder that was saved without one."""
    return None if _has_no_tokenizer(name) else load_tokenizer(name)


def _has_no_tokenizer(name: Name) -> bool:
    return os.path.exists(name) and not any(any(Path(name).glob(files)) for files in ("tokenizer*", "vocab*"))


def load_model(name: Name, dtype: torch.dtype | None = None) -> Any:
    """A causal language model of the tapered class, whether or not the checkpoint is tapered.

    In the checkpoint's own dtype, the weights stay memory-mapped from their files and take no memory of their own.
    """
    config = read_config(name)
    fix = "Download or save the checkpoint again."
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


def rebuild(model: Any, config: Any, changed: dict[str, torch.Tensor] | None = None) -> Any:
    """A model for `config` that shares the storage of `model`'s weights, apart from those in `changed`."""
    adapter = config.family.adapter
    weights = model.state_dict() | (adapter().unscaled_weights(model) if adapter else {}) | (changed or {})
    if changes_dwa(model, config):
        del weights[f"{model.base_model_prefix}.dwa.offsets"]
    return load_weights(model_class(config.family, "ForCausalLM"), config, weights, like=model)


def load_weights(cls: Any, config: Any, weights: dict[str, torch.Tensor], like: Any) -> Any:
    """A `cls` that holds these very tensors, with the dtype, name and generation config of the model `like`."""
    with quiet():
        model = cls.from_pretrained(None, config=config, state_dict=weights, dtype=like.dtype)
    model.generation_config = copy.deepcopy(like.generation_config)
    model.name_or_path = model.config.name_or_path = like.name_or_path
    return model


def changes_dwa(model: Any, config: Any) -> bool:
    """Whether `config` drops or alters the model's DWA, which is refused if that has been trained."""
    dwa = getattr(model.base_model, "dwa", None)
    if dwa is None or (dwa.dilation, dwa.period) == (config.dwa_dilation, config.dwa_period):
        return False
    if dwa.offsets.any():
        raise TaperedError(f"The source has trained DWA weights for {dwa.dilation}x{dwa.period}. Drop --dwa.")
    return True


def fingerprint(model: Any) -> str:
    """Tells one model's weights from another's, by the start of each tensor."""
    starts = (weight.detach().flatten()[:64].float().numpy().tobytes() for weight in model.parameters())
    return hashlib.sha256(b"".join(starts)).hexdigest()


def own_weights(model: Any) -> Any:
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
