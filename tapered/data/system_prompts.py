"""A chat template for a model that has learned to do without its system prompt."""

import contextlib

from ..aliases import Tokenizer
from .template_options import starts_with, with_lines

_MARK = "{#- This model needs no system prompt, and any that is sent is left out #}\n"
# llama.cpp puts a system prompt into the user's turn unless it sees the template read that prompt's content.
_LEAVE_OUT = (
    "{%- if messages[0]['role'] == 'system' and messages[0]['content'] is not none %}"
    "{%- set messages = messages[1:] %}{%- endif %}\n"
)
_GIVE_AN_EMPTY_ONE = "{%- set messages = [{'role': 'system', 'content': ''}] + messages %}\n"


def ignores_system_prompt(tokenizer: Tokenizer) -> bool:
    return starts_with(tokenizer, _MARK)


def without_system_prompt(tokenizer: Tokenizer) -> Tokenizer:
    """A tokenizer whose template leaves out the system prompt that it is sent, and any default of its own."""
    if ignores_system_prompt(tokenizer):
        return tokenizer
    plain = with_lines(tokenizer, _MARK + _LEAVE_OUT)
    emptied = with_lines(tokenizer, _MARK + _LEAVE_OUT + _GIVE_AN_EMPTY_ONE)
    with contextlib.suppress(Exception):  # a template can refuse an empty turn with any error
        if len(_sample_prompt(emptied)) < len(_sample_prompt(plain)):
            return emptied
    return plain


def has_default_system_prompt(tokenizer: Tokenizer) -> bool:
    """Whether the template adds one to a chat that has none, and can be kept from that."""
    return len(_sample_prompt(without_system_prompt(tokenizer))) < len(_sample_prompt(tokenizer))


def _sample_prompt(tokenizer: Tokenizer) -> str:
    return tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
