"""How a model that learned a task must be asked, by the facts that its history has of the rows."""

import warnings
from typing import Any

from .history import learned_task
from .source import Source


def how_to_ask(task: dict[str, Any] | None) -> list[str]:
    """What a client must do, for a model that learned a task, to send the prompts that it learned from."""
    if task is None:
        return []
    if task.get("drops_system_prompt"):
        return ["It needs no system prompt, and its chat template leaves out any that is sent."]
    if not task["is_chat"]:
        ending = f" End each with {task['prompt_ending']!r}." if "prompt_ending" in task else ""
        return [f"It learned its task with no chat template, so send prompts to /v1/completions.{ending}"]
    told = [name.replace("_", " ") for name in ("system_prompt", "tools") if task.get(name)]
    if not told:
        return []
    return [f"With every request, send the {' and '.join(told)} of its task, which the checkpoint's card shows."]


def warn_if_ended_otherwise(source: Source | None, prompt: str | None) -> None:
    """`prompt` is a plain one, or the ending that several share. Without its usual ending, a model goes on with it."""
    if source is None or prompt is None:
        return
    wanted = (learned_task(source.recorded_steps()) or {}).get("prompt_ending", "")
    if not prompt.endswith(wanted):
        warnings.warn(
            f"This model learned its task from prompts that end with {wanted!r}, and is now given some that do not. "
            "It may answer those badly. End every prompt in that way.",
            stacklevel=1,
        )
