"""From parsed options to library calls, and from their results to standard output."""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

from ..analysis import analyze
from ..checkpoint.publish import check_login, push
from ..conversion import convert_checkpoint, plan
from ..data import Data
from ..errors import TaperedError
from ..export.command import export
from ..inference import evaluate, generate
from ..training import train

Options = dict[str, Any]

_DATA_OPTIONS = {"text_column": "text_columns", "data_config": "config", "data_split": "split", "max_tokens": None}


def _with_data(options: Options) -> Options:
    """Gather the options that say how to read into each data set that is named."""
    reading = {field or name: options.pop(name) for name, field in _DATA_OPTIONS.items() if name in options}
    if reading and "data" not in options:
        raise TaperedError("--text-column, --data-config, --data-split and --max-tokens describe --data. Give it too.")
    splits = {
        "data": None,
        "eval_data": options.pop("eval_split", "validation"),
        "ood_data": options.pop("ood_split", None),
    }
    for name in splits.keys() & options.keys():
        options[name] = Data(options[name], **reading | ({"split": splits[name]} if splits[name] else {}))
    return options


def _printing(function: Callable[..., Any]) -> Callable[[Options, str], None]:
    def command(options: Options, _: str) -> None:
        as_json = options.pop("json", False)
        result = function(**_with_data(options))
        print(json.dumps(result.to_dict(), indent=2) if as_json else result)

    return command


def _convert(options: Options, command: str) -> None:
    repo, private = options.pop("push_to_hub", None), options.pop("private", False)
    if repo is not None:
        check_login(repo)
    elif private:
        raise TaperedError("--private describes the repository of --push-to-hub. Give both, or neither.")
    if report := convert_checkpoint(command=command, **_with_data(options)):
        print(report, flush=True)
    if report and repo is not None:
        print(push(options["out"], repo, private))


def _train(options: Options, command: str) -> None:
    trainer_options = _parse_trainer_arguments(options.pop("trainer_arguments"))
    if report := train(command=command, **_with_data(options), **trainer_options):
        print(report)


def _parse_trainer_arguments(arguments: list[str]) -> Options:
    from transformers import HfArgumentParser, TrainingArguments

    parser = HfArgumentParser(TrainingArguments, allow_abbrev=False, exit_on_error=False)
    for action in parser._actions:  # only what was given, so that a recipe's settings stand
        action.default = argparse.SUPPRESS
    try:
        given, unknown = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise TaperedError(f"{error}. See transformers' TrainingArguments.") from error
    if unknown:
        raise TaperedError(f"Neither tapered train nor Trainer has the option {unknown[0]}. Check its spelling.")
    return vars(given)


def _generate(options: Options, _: str) -> None:
    result = generate(**options, on_text=lambda text: print(text, end="", flush=True))
    print()
    print(result.speed(), file=sys.stderr)


COMMANDS: dict[str, Callable[[Options, str], None]] = {
    "plan": _printing(plan),
    "convert": _convert,
    "push": _printing(push),
    "train": _train,
    "eval": _printing(evaluate),
    "generate": _generate,
    "export": lambda options, command: print(export(command=command, **options)),
    "analyze": _printing(analyze),
}
