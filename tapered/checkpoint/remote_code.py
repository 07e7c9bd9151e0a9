"""The config of a checkpoint whose architecture is in its remote code, which runs only with `trust_remote_code`."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..errors import TaperedError, first_line
from ..families.configs import config_class, is_tapered
from ..families.detecting.layout import Classes
from ..families.registered.bundling import FAMILY_MODULE
from ..families.registered.contract import check_kinds
from ..families.registered.registering import KNOWN, check_model_type, new_family, registered_family
from ..families.registration import is_registered
from ..modeling.configuration_tapered import check_format_version
from .contents import CONFIG, REGISTERED_CODE, matching
from .repository import Repository


def needs_remote_code(fields: dict[str, Any]) -> bool:
    model_type = str(fields.get("model_type"))
    paths = [str(path) for path in (fields.get("auto_map") or {}).values()]
    if model_type.startswith("tapered_"):
        return any(path.startswith(f"{FAMILY_MODULE}.") for path in paths)
    # Some stock checkpoints still ship the code that transformers has since adopted under the same names.
    is_adopted = all(hasattr(transformers, path.rpartition(".")[2]) for path in paths)
    return bool(paths) and not (is_adopted and model_type in transformers.CONFIG_MAPPING)


def remote_config(files: Repository, fields: dict[str, Any], trust_remote_code: bool) -> PreTrainedConfig:
    """For `fields` that need remote code. The family is known from then on."""
    check_format_version(fields)
    model_type = str(fields.get("model_type"))
    folder = files.folder.parent if files.folder.is_file() else files.folder
    files.fetch(r"[^/]+\.py" if trust_remote_code else REGISTERED_CODE, decisive=())
    for family in reversed(KNOWN):
        if model_type == f"tapered_{family.model_type}" and _ships(folder, family):
            return _built(config_class(family), fields, files)
    if trust_remote_code:
        return _trusted(folder, fields, files)
    name = model_type.removeprefix("tapered_")
    is_taken = name != model_type and is_registered(name)
    other = f", which is not that of the registered {name}" if is_taken else ""
    raise TaperedError(
        f"{files} needs its remote code (auto_map in {CONFIG}){other}. If you trust that, give --trust-remote-code."
    )


def _ships(folder: Path, family: Any) -> bool:
    """Whether the user's files there are the very ones that this family runs."""
    home = Path(family.module.__file__).parent
    names = set(matching(REGISTERED_CODE, (file.name for file in home.iterdir()))) - {f"{FAMILY_MODULE}.py"}
    return all(
        (folder / name).is_file() and (folder / name).read_bytes() == (home / name).read_bytes() for name in names
    )


def _trusted(folder: Path, fields: dict[str, Any], files: Repository) -> PreTrainedConfig:
    config = _built(_class_for("AutoConfig", folder, fields), fields, files)
    family = registered_family(config)
    if family is not None:  # it is tapered, or its module registers it
        return _built(config_class(family), fields, files) if is_tapered(config) else config
    check_model_type(type(config))
    head = _class_for("AutoModelForCausalLM", folder, fields)
    body = _class_for("AutoModel", folder, fields) if "AutoModel" in fields["auto_map"] else head
    if body is head:
        with torch.device("meta"):
            body = type(head(config).base_model)
    classes = Classes(type(config), body, head)
    check_kinds(classes)
    new_family(classes, {}, config)
    return config


def _class_for(auto_class: str, folder: Path, fields: dict[str, Any]) -> Any:
    if auto_class not in fields["auto_map"]:
        raise TaperedError(f'The auto_map has no {auto_class}. Add it to {CONFIG}, as "module.Class".')
    path = str(fields["auto_map"][auto_class])
    if path.rpartition("--")[2].count(".") != 1:
        raise TaperedError(f'The auto_map has {path!r:.80}. Write "module.Class", for a module.py beside {CONFIG}.')
    try:
        return get_class_from_dynamic_module(path, str(folder))
    except TaperedError:
        raise
    except Exception as error:  # it is anyone's code
        install = "Install what it needs, and import a file beside it as `from .name import`."
        fix = install if isinstance(error, ImportError) else "Correct that code, or the auto_map."
        raise TaperedError(f"Cannot import {path}. {type(error).__name__}: {first_line(error)} {fix}") from error


def _built(cls: Any, fields: dict[str, Any], files: Repository) -> PreTrainedConfig:
    try:
        # The files have been compared or trusted by now.
        return cls.from_dict({name: value for name, value in fields.items() if name != "own_code_hash"})
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise TaperedError(f"The config of {files} is invalid: {cause} Correct {CONFIG}.") from error
