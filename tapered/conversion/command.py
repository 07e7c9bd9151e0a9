"""`tapered.convert` and `tapered convert`."""

import os
import sys
from typing import Any

from transformers import PreTrainedModel

from ..checkpoint.card import Origin, describe_call, write_card
from ..checkpoint.loading import (
    Name,
    check_supported,
    find_tokenizer,
    load_model,
    load_tokenizer,
    own_weights,
    read_config,
    rebuild,
)
from ..checkpoint.output import SHARD_SIZE, check_output, staged
from ..data import local_paths
from ..errors import TaperedError
from ..tapering import as_tapered_config
from .options import Options
from .pipeline import Conversion
from .report import Report


def convert(model: Name | PreTrainedModel, schedule: str = "cosine", *, tokenizer: Any = None, **options: Any) -> Any:
    """Return a tapered causal language model made from a Hub name, a folder or a model, which is left untouched.

    `options` are the fields of `tapered.conversion.Options`. `tokenizer` is needed only to read `data` for a model
    that has none at its `name_or_path`. The report goes to standard error, and stays in `conversion_report`.
    """
    settings = Options(schedule=schedule, **options)
    is_name = isinstance(model, str | os.PathLike)
    config = as_tapered_config(read_config(model) if is_name else _config_of(model))
    config._attn_implementation = None  # fitting is in float32, which flash attention refuses
    if settings.data is not None and tokenizer is None:
        tokenizer = load_tokenizer(model if is_name else model.name_or_path)  # type: ignore[union-attr]
    conversion = Conversion(config, settings, tokenizer)

    result, report = conversion.run(load_model(model) if is_name else rebuild(model, config))
    result = own_weights(result)
    if not isinstance(model, str | os.PathLike):
        result.to(model.device).set_attn_implementation(model.config._attn_implementation)
    result.conversion_report = report
    print(report, file=sys.stderr)
    return result


def _config_of(model: Any) -> Any:
    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        raise TaperedError(
            "Give a Hub name, a folder or a transformers model. Merge a PEFT adapter into its base first."
        )
    check_supported(model.config.to_dict())
    if not model.can_generate():
        raise TaperedError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise TaperedError("Some of this model's weights are not in memory. Give its folder or Hub name instead.")
    return model.config


def convert_checkpoint(
    name: Name, out: Name, *, overwrite: bool = False, command: str | None = None, **options: Any
) -> Report:
    """Convert from disk to disk, a layer at a time, and write the tokenizer, the licence and a model card too.

    `out` appears whole or not at all. `command` is what the card gives as the way to make it again.
    """
    settings = Options(**options)
    folder = check_output(out, [name, *local_paths(settings.data)], overwrite)
    config = as_tapered_config(read_config(name))
    tokenizer = find_tokenizer(name) if settings.data is None else load_tokenizer(name)
    conversion = Conversion(config, settings, tokenizer, folder)
    source, origin = load_model(name), Origin.of(name)

    with staged(folder, overwrite) as result:
        model, report = conversion.run(source, result.parent)
        model.save_pretrained(result, max_shard_size=SHARD_SIZE)
        if tokenizer is not None:
            tokenizer.save_pretrained(result)
        command = command or describe_call("tapered.convert_checkpoint", name, out, **options)
        write_card(result, str(out), model.config, origin, command, str(report))
    return report
