"""`tapered.convert` and `tapered convert`."""

import contextlib
import inspect
import os
import sys
from dataclasses import replace
from typing import Any, Unpack

from transformers import PreTrainedConfig, PreTrainedModel

from ..aliases import Model, Name, Tokenizer
from ..checkpoint.history import Step
from ..checkpoint.loading import check_config, load_tokenizer
from ..checkpoint.output import check_output, existing_parent, staged, work_folder
from ..checkpoint.publish import check_login, open_repository, push
from ..checkpoint.saving import Writer
from ..checkpoint.source import Source
from ..configuration.tapering import as_tapered_config
from ..data import local_paths
from ..errors import TaperedError
from ..families.lookup import is_multimodal
from ..surgery.rebuilding import rebuild, unshare_weights, within
from .healing.running import is_first_process, is_launched, together
from .options import ConvertOptions, Options
from .pipeline import Conversion
from .report import Report


def convert(
    model: Name | PreTrainedModel,
    schedule: str = Options.schedule,
    *,
    tokenizer: Tokenizer | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    **options: Unpack[ConvertOptions],
) -> Model:
    """Return a tapered causal language model. The report goes to standard error, and stays in `conversion_report`.

    Args:
        model: A Hub name, a folder, or a model, which is left untouched. A name takes `revision` and `subfolder`.
        trust_remote_code: Run the checkpoint's own code, which only an architecture of a user's own needs.
        schedule: One of `taper`'s, or "measured".
        tokenizer: Needed only to read `data` for a model that has none at its `name_or_path`.
        options: The other fields of `tapered.conversion.Options`.
    """
    settings = _settings(schedule, options)
    needs_tokenizer = settings.data is not None and tokenizer is None
    if isinstance(model, str | os.PathLike):
        source = Source(model, None, revision, subfolder, whole=True, trust_remote_code=trust_remote_code)
        conversion = Conversion(source.config, settings, source.tokenizer if needs_tokenizer else tokenizer)
        result, report = conversion.run(source.model)
        result = unshare_weights(source.completed(result)) if source.is_multimodal else result
    else:
        if revision is not None or subfolder is not None:
            raise TaperedError("revision and subfolder describe a name, and this model is loaded. Drop them.")
        config = as_tapered_config(_config_of(model))
        config._attn_implementation = None  # fitting is in float32, which flash attention refuses
        conversion = Conversion(config, settings, load_tokenizer(model.name_or_path) if needs_tokenizer else tokenizer)
        result, report = conversion.run(rebuild(model, config))
        result = unshare_weights(within(model, result)) if is_multimodal(model.config) else result
        result.to(model.device).set_attn_implementation(model.config._attn_implementation)
    result.conversion_report = report
    print(report, file=sys.stderr)
    return result


def _config_of(model: PreTrainedModel) -> PreTrainedConfig:
    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        raise TaperedError(
            "Give a Hub name, a folder or a transformers model. Merge a PEFT adapter into its base first."
        )
    check_config(model.config)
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
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    private: bool = False,
    command: str | None = None,
    **options: Unpack[ConvertOptions],
) -> Report | None:
    """`convert` from disk to disk, a layer at a time. The result has the source's other files, a history and a card.

    Under a launcher all processes heal together, and only the first returns a report.

    Args:
        name: A Hub name or a folder. `revision` and `subfolder` are as in `from_pretrained`.
        trust_remote_code: Run the checkpoint's own code, which only an architecture of a user's own needs.
        out: The folder to write. `overwrite` allows it to hold files, and replaces those of a checkpoint.
        push_to_hub: A repository to upload the result to, which `private` makes private.
        command: What the card gives as the way to make it again, in place of the options.
    """
    settings = _settings(schedule, options)
    if push_to_hub is not None:
        check_login(push_to_hub)
    elif private:
        raise TaperedError("--private describes the repository of --push-to-hub. Give both, or neither.")
    source = Source(name, None, revision, subfolder, whole=True, trust_remote_code=trust_remote_code)
    inputs = [source.files.folder, *local_paths(settings.data), *local_paths(settings.eval_data)]
    folder = check_output(out, inputs, overwrite)
    source.scratch = existing_parent(work_folder(folder))
    tokenizer = source.find_tokenizer() if settings.data is None else source.tokenizer
    writer = Writer(source, tokenizer, source.files, out)
    named = {**options} if schedule is Options.schedule else {"schedule": schedule, **options}
    step = Step.of("convert", source.files, named | {"trust_remote_code": trust_remote_code or None}, command)
    with together(settings.device) if settings.heal_tokens and is_launched() else contextlib.nullcontext():
        conversion = Conversion(source.config, settings, tokenizer, folder)
        if not is_first_process():
            conversion.assist(source.model, work_folder(folder))
            return None
        with staged(folder, overwrite) as result:
            model = source.model
            if push_to_hub is not None:
                open_repository(push_to_hub, private)
            model, report = conversion.run(model, result.parent)
            report.follows_changes = any(earlier.changes_outputs for earlier in source.earlier_steps())
            writer.write(model, result, _recorded(step, conversion, report))
            del model  # it maps files of the work folder, which Windows and NFS could not remove
    report.is_multimodal = source.is_multimodal
    if push_to_hub is not None:
        try:
            report.url = push(folder, push_to_hub, private)
        except TaperedError:
            print(report, file=sys.stderr)
            raise
    return report


def _settings(schedule: str, options: Any) -> Options:
    for name in options.keys() - ConvertOptions.__annotations__.keys():
        if name in inspect.signature(convert_checkpoint).parameters:
            raise TaperedError(
                f"convert returns a model and writes nothing. For {name}, use tapered.convert_checkpoint."
            )
        raise TaperedError(f"A conversion has no option {name}. See tapered.conversion.Options.")
    return Options(schedule=schedule, **options)


def _recorded(step: Step, conversion: Conversion, report: Report) -> Step:
    for role, reading in conversion.data.readings.items():
        step.add_data(role, getattr(conversion.options, role), reading)
    changes = report.changes_outputs
    return replace(
        step, figures=report.figures(), results=report.table(), notes=report.notes(), changes_outputs=changes
    )
