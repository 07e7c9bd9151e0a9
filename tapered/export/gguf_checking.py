"""Compares the tokens that llama.cpp gives some texts with those that the model is meant to get."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..aliases import Tokenizer
from ..data.chats import Chat
from ..data.encoding import RowEncoder
from ..errors import TaperedError

_PROGRAM = "llama-tokenize"
_LONGEST = 4096
SAMPLE_CHAT = Chat(
    [
        {"role": "user", "content": "Where is the cat?"},
        {"role": "assistant", "content": "In the barn."},
        {"role": "user", "content": "And the dog?"},
    ]
)
_TEXTS = {
    "plain words": "The cat went to the barn, and I'll go too.",
    "numbers": "In 2024 it cost 1234567.89, or 3.5%.",
    "runs of spaces and line breaks": "a  b   c\n\n\td \n e",
    "accents and other scripts": "Café naïve, Привет, 東京 🙂",
    "accents that are written apart": "Cafe\u0301 nai\u0308ve",
    "code": 'getValue(x=[1,2]); path/to/File.txt\n{"a": "B"}',
}


def token_differences(path: Path, tokenizer: Tokenizer, for_chat: bool, starts_with_bos: bool) -> list[str] | None:
    """The names of the texts that llama.cpp splits otherwise, or `None` if it is not on PATH.

    Args:
        for_chat: The file is meant for chats, so the texts are tried as a user's turn too.
        starts_with_bos: The file tells llama.cpp to put a BOS token before every prompt.
    """
    if shutil.which(_PROGRAM) is None:
        return None
    encoder = RowEncoder(tokenizer, _LONGEST)
    requests: dict[str, str | Chat] = dict(_TEXTS)
    if for_chat:
        requests = {name: Chat([{"role": "user", "content": text}]) for name, text in _TEXTS.items()}
        requests = {"a sample chat": SAMPLE_CHAT, **requests, "a prompt with no chat template": _TEXTS["plain words"]}

    differing = []
    for name, request in requests.items():
        text = request if isinstance(request, str) else encoder.template.render(request.turns, ask=True)
        if isinstance(request, Chat):
            text = chat_opening(tokenizer) + text
            if starts_with_bos:  # the server takes the template's own off
                text = text.removeprefix(tokenizer.bos_token)
        if _llama_cpp_tokens(path, text) != encoder.prompt(request):
            differing.append(name)
    return differing


def chat_opening(tokenizer: Tokenizer) -> str:
    """What a chat must start with in a file that puts no space before a text, where the tokenizer puts one."""
    encoder = RowEncoder(tokenizer, _LONGEST)
    if adds_space_after_special(tokenizer):
        return ""
    text = encoder.template.render(SAMPLE_CHAT.turns, ask=True)
    first = tokenizer.convert_ids_to_tokens(encoder.prompt(SAMPLE_CHAT)[0])
    return " " if first.startswith("▁") and not text.startswith(" ") else ""


def adds_space_after_special(tokenizer: Tokenizer) -> bool:
    """Whether a SentencePiece tokenizer puts a space before text that follows a special token, as llama.cpp would."""
    special = tokenizer.bos_token or tokenizer.eos_token
    return special is not None and tokenizer.tokenize(f"{special}a")[1].startswith("▁")


def _llama_cpp_tokens(path: Path, text: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "text.txt")
        file.write_text(text, encoding="utf-8", newline="")
        command = [_PROGRAM, "-m", str(path), "-f", str(file), "--ids", "--no-escape", "--log-disable"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = done.stderr.strip().splitlines()[-1:] or [f"status {done.returncode}"]
        raise TaperedError(
            f"llama.cpp cannot read this tokenizer: {reason[0][:200]}. Upgrade it, or use --format transformers."
        )
    return json.loads(done.stdout)
