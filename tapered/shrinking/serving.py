"""The commands that export and serve a result, in the best runtime that can hold it."""

import shlex
from pathlib import Path

from ..aliases import Config, Name
from ..errors import TaperedError
from ..export.gguf_architectures import architecture_for
from ..export.one_exit import exit_config


def serving_commands(config: Config, out: Name, is_multimodal: bool) -> list[str]:
    folder = str(Path(out))
    if folder.startswith("-"):
        folder = f"./{folder}"
    if is_multimodal or not _fits_gguf(config):
        return [shlex.join(["transformers", "serve", folder, "--trust-remote-code"])]
    file = f"{folder}.gguf"
    return [
        shlex.join(["tapered", "export", folder, file, "--quantize", "Q8_0"]),
        shlex.join(["llama-server", "-m", file]),
    ]


def _fits_gguf(config: Config) -> bool:
    if config.family.kind == "registered":
        return False
    try:
        architecture_for(exit_config(config, config.num_hidden_layers))
    except TaperedError:
        return False
    return True
