"""What a chat template reads besides the chat, such as `enable_thinking` or today's date.

An option is fixed by lines at the top of the template's own text. So every reader of the template gets it, servers too.
"""

import copy
import datetime
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError

TemplateOptions = dict[str, Any]

DATE = "date"  # the option that stands for what `strftime_now` gives
REASONING_SWITCHES = ("enable_thinking", "thinking")
_OPENING = "{#- Options that were fixed when this model was made #}\n"
_CLOSING = "{#- End of the options #}\n"
_SETTING = re.compile(r"^\{%- set (\w+) = (.*) %\}$", re.MULTILINE)
_DATE_VARIABLE = "fixed_date"
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1""")
_GIVEN_BY_THE_ROW = ("messages", "tools", "add_generation_prompt")


def reads(tokenizer: Tokenizer, name: str) -> bool:
    """Whether the tokenizer's chat template has any use for this option."""
    pattern = r"strftime_now" if name == DATE else rf"""(?<![\w.'"]){re.escape(name)}(?![\w'"])"""
    return any(re.search(pattern, _without_options(text)) for text in _templates(tokenizer).values())


def fixed_options(tokenizer: Tokenizer) -> TemplateOptions:
    """The options that are written into the tokenizer's chat template."""
    text = next(iter(_templates(tokenizer).values()), "")
    if not text.startswith(_OPENING):
        return {}
    options = {}
    for name, literal in _SETTING.findall(text.partition(_CLOSING)[0]):
        options[DATE if name == _DATE_VARIABLE else name] = None if literal == "none" else json.loads(literal)
    return options


def with_options(tokenizer: Tokenizer, options: Mapping[str, Any] | None) -> Tokenizer:
    """A tokenizer whose template has these options fixed, besides any that it had. The given one is not changed."""
    if not options:
        return tokenizer
    for name, value in options.items():
        _check_option(tokenizer, name, value)
    merged = fixed_options(tokenizer) | dict(options)
    templates = {}
    for name, text in _templates(tokenizer).items():
        plain = _without_options(text)
        templates[name] = _OPENING + "".join(_lines(merged, plain)) + _CLOSING + plain
    return _with_templates(tokenizer, templates)


def with_lines(tokenizer: Tokenizer, lines: str) -> Tokenizer:
    """A tokenizer whose template starts with these lines, after any fixed options."""
    templates = {}
    for name, text in _templates(tokenizer).items():
        plain = _without_options(text)
        templates[name] = text.removesuffix(plain) + lines + plain
    return _with_templates(tokenizer, templates)


def starts_with(tokenizer: Tokenizer, lines: str) -> bool:
    """Whether `with_lines` gave its template these."""
    return any(_without_options(text).startswith(lines) for text in _templates(tokenizer).values())


def _with_templates(tokenizer: Tokenizer, templates: dict[str, str]) -> Tokenizer:
    changed = copy.copy(tokenizer)
    changed.chat_template = templates if isinstance(tokenizer.chat_template, dict) else templates["default"]
    return changed


def with_job_date(tokenizer: Tokenizer, date: str | None = None) -> Tokenizer:
    """A job must see one date from start to end, even if it is resumed on another day. The default is today."""
    if not reads(tokenizer, DATE) or DATE in fixed_options(tokenizer):
        return tokenizer
    return with_options(tokenizer, {DATE: date or today()})


def today() -> str:
    return datetime.date.today().isoformat()


def _templates(tokenizer: Tokenizer) -> dict[str, str]:
    template = getattr(tokenizer, "chat_template", None)
    if not template:
        return {}
    return template if isinstance(template, dict) else {"default": template}


def _without_options(text: str) -> str:
    return text.partition(_CLOSING)[2] if text.startswith(_OPENING) else text


def _check_option(tokenizer: Tokenizer, name: str, value: Any) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in _GIVEN_BY_THE_ROW or not reads(tokenizer, name):
        raise TaperedError(f"The chat template has no option {name!r}. Check its spelling, or drop it.")
    is_plain = isinstance(value, bool | int | str | None) or (isinstance(value, float) and math.isfinite(value))
    if not is_plain:
        raise TaperedError(f"The template option {name} is {value!r:.60}. Give true, false, a number or a text.")
    if name in REASONING_SWITCHES and not isinstance(value, bool):
        raise TaperedError(f"The template option {name} is {value!r:.60}. Give true or false.")
    if name == DATE:
        try:
            datetime.date.fromisoformat(value)
        except (TypeError, ValueError) as error:
            raise TaperedError(f"The template option date is {value!r:.60}. Give one such as 2026-01-31.") from error


def _lines(options: TemplateOptions, template: str) -> list[str]:
    lines = []
    for name, value in options.items():
        variable = _DATE_VARIABLE if name == DATE else name
        lines.append(f"{{%- set {variable} = {_literal(value)} %}}\n")
    if DATE in options:
        date = datetime.date.fromisoformat(options[DATE])
        texts = {form: date.strftime(form) for _, form in _DATE_FORMAT.findall(template)}
        lookup = f"{_literal(texts)}.get(form, {_DATE_VARIABLE})"
        lines.append(f"{{%- macro strftime_now(form) %}}{{{{- {lookup} }}}}{{%- endmacro %}}\n")
    return lines


def _literal(value: Any) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
