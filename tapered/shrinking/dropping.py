"""Teaching a student to do without the system prompt with which its source is run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..aliases import Config, Tokenizer
from ..data import Examples
from ..data.chats import Chat
from ..data.requests import Request
from ..data.system_prompts import has_default_system_prompt
from ..errors import TaperedError
from ..inference.prefix import can_share
from .course import Course


def check_one_system_prompt(requests: Sequence[Request], tokenizer: Tokenizer) -> None:
    """A model can learn to do without one prompt. It could not tell which of several a request was meant for."""
    chats = [request.asked for request in requests if isinstance(request.asked, Chat)]
    if len(chats) < len(requests):
        raise TaperedError(
            "--drop-system-prompt needs chats, and some rows are plain text. Give the prompt as a system turn of "
            "messages, or drop the option: a start that all rows share is still computed only once."
        )
    prompts = {chat.system_prompt for chat in chats}
    if len(prompts) > 1:
        raise TaperedError(
            f"--drop-system-prompt needs the same system prompt in every row, and these have {len(prompts):,} "
            "different ones, counting none as one. Give the rows of one, or drop the option."
        )
    if prompts == {None} and not has_default_system_prompt(tokenizer):
        raise TaperedError("These rows have no system prompt, and the template adds none. Drop --drop-system-prompt.")


@dataclass(frozen=True)
class Openings:
    """How the rows start with the system prompt and without it, in the source's tokens. The rest of each is alike."""

    told: list[int]
    untold: list[int]

    @classmethod
    def between(cls, told: Examples, untold: Examples, config: Config) -> "Openings | None":
        """`None` if the rows differ in more, as where a template moves the system prompt to the last request."""
        if len(told) != len(untold) or not can_share(config, int(told.lengths.max())):
            return None
        short = untold.shared_start()
        long = told[0]["input_ids"][: told.lengths[0] - untold.lengths[0] + len(short)].tolist()
        for index in range(len(told)):
            if not np.array_equal(told[index]["input_ids"], long + untold[index]["input_ids"][len(short) :].tolist()):
                return None
        return cls(long, short)


def line_up(course: Course, openings: Openings | None) -> None:
    """Have the teacher read each row after the system prompt. Where it cannot, only answers are learned."""
    shared = course.rows.shared_start()
    spelled = course.in_source_tokens(shared)
    if openings is not None and spelled[: len(openings.untold)] == openings.untold:
        course.task.prefix = shared
        course.teacher_prefix = openings.told + spelled[len(openings.untold) :]
    else:
        course.task.objective = replace(course.task.objective, source_share=0.0, state_weight=0.0)
