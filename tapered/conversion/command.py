"""`tapered.convert` and `tapered convert`."""

import contextlib
import os
import sys
from typing import Unpack

from transformers import PreTrainedConfig, PreTrainedModel

from ..aliases import Model, Name, Tokenizer
from ..checkpoint.card import describe_call, write_card
from ..checkpoint.loading import check_supported, load_tokenizer, own_weights, rebuild
from ..checkpoint.output import SHARD_SIZE, check_output, staged, work_folder
from ..checkpoint.source import Source
from ..configuration.tapering import as_tapered_config
from ..data import local_paths
from ..errors import TaperedError
from .healing.running import is_first_process, is_launched, together
from .options import ConvertOptions, Options
from .pipeline import Conversion
from .report import Report


def convert(
    model: Name | PreTrainedModel,
    schedule: str = Options.schedule,
    *,
    tokenizer: Tokenizer | None = None,
    **options: Unpack[ConvertOptions],
) -> Model:
    """Return a tapered causal language model. The report goes to standard error, and stays in `conversion_report`.

    Args:
        model: A Hub name, a folder, or a model, which is left untouched.
        schedule: One of `taper`'s, or "measured".
        tokenizer: Needed only to read `data` for a model that has none at its `name_or_path`.
        options: The other fields of `tapered.conversion.Options`.
    """
    settings = Options(schedule=schedule, **options)
    needs_tokenizer = settings.data is not None and tokenizer is None
    if isinstance(model, str | os.PathLike):
        source = Source(model)
        conversion = Conversion(source.config, settings, source.tokenizer if needs_tokenizer else tokenizer)
        result, report = conversion.run(source.model)
        own_weights(result)
    else:
        config = as_tapered_config(_config_of(model))
        config._attn_implementation = None  # fitting is in float32, which flash attention refuses
        conversion = Conversion(config, settings, load_tokenizer(model.name_or_path) if needs_tokenizer else tokenizer)
        result, report = conversion.run(rebuild(model, config))
        own_weights(result).to(model.device).set_attn_implementation(model.config._attn_implementation)
    result.conversion_report = report
    print(report, file=sys.stderr)
    return result


def _config_of(model: PreTrainedModel) -> PreTrainedConfig:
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
    name: Name,
    out: Name,
    *,
    schedule: str = Options.schedule,
    overwrite: bool = False,
    command: str | None = None,
    **options: Unpack[ConvertOptions],
) -> Report | None:
    """`convert` from disk to disk, a layer at a time. It writes the tokenizer, the licence and a model card too.

    Under a launcher all processes heal together, and only the first returns a report.

    Args:
        name: A Hub name or a folder.
        out: The folder to write, which `overwrite` allows to hold files.
        command: What the card gives as the way to make it again.
    """
    settings = Options(schedule=schedule, **options)
    inputs = [name, *local_paths(settings.data), *local_paths(settings.eval_data)]
    folder, source = check_output(out, inputs, overwrite), Source(name)
    tokenizer = source.find_tokenizer() if settings.data is None else source.tokenizer
    named = options if schedule is Options.schedule else {"schedule": schedule, **options}
    command = command or describe_call("tapered.convert_checkpoint", name, out, **named)
    with together(settings.device) if settings.heal_tokens and is_launched() else contextlib.nullcontext():
        conversion, origin = Conversion(source.config, settings, tokenizer, folder), source.origin
        if not is_first_process():
            conversion.assist(source.model, work_folder(folder))
            return None
        with staged(folder, overwrite) as result:
            model, report = conversion.run(source.model, result.parent)
            model.save_pretrained(result, max_shard_size=SHARD_SIZE)
            if tokenizer is not None:
                tokenizer.save_pretrained(result)
            write_card(result, str(out), model.config, origin, command, str(report))
    return report
