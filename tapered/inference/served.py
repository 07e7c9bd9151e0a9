"""The answers of a GGUF file, from a `llama-server` that runs on this machine for the length of the job."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from ..data.chats import Chat
from ..data.requests import Request, Written
from ..data.templates import ChatTemplate
from ..errors import TaperedError, first_line
from ..progress import progress
from .answering import RowAnswers

_PROGRAM = "llama-server"
_HOST = "127.0.0.1"
_SLOTS = 16  # rows at once, since a batch makes far better use of the hardware
_TEMPLATE_TOKENS = 1024  # room for what a template adds to a chat
_POLL_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 3600


def is_gguf(name: object) -> bool:
    return isinstance(name, str | Path) and Path(name).suffix.lower() == ".gguf" and not Path(name).is_dir()


def check_can_serve(file: Path) -> None:
    if not file.is_file():
        raise TaperedError(f"There is no file {str(file)!r}. Write one with `tapered export`.")
    if shutil.which(_PROGRAM) is None:
        raise TaperedError(f"A GGUF file is scored by {_PROGRAM}, which is not on PATH. Install llama.cpp.")


def served_answers(file: Path, requests: Sequence[Request], longest: int, new_tokens: int) -> list[RowAnswers | None]:
    """The greedy answers, with the file's own template and tokenizer. `None` for a row that is too long."""
    most_bytes = max(len(repr(request.record.content).encode()) for request in requests)  # a token has at least one
    context = min(longest, most_bytes + _TEMPLATE_TOKENS) + new_tokens
    with ThreadPoolExecutor(_SLOTS) as pool, _running(file, context) as server:  # which stops first, and frees the pool
        try:
            answers = pool.map(lambda request: server.answer_row(request, new_tokens), requests)
            return list(progress(f"Asking {file.name}", answers, total=len(requests), unit="row", leave=False))
        except (OSError, http.client.HTTPException) as error:
            raise TaperedError(f"{_PROGRAM} stopped answering: {first_line(error)} Check the free memory.") from error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class _Server:
    def __init__(self, port: int) -> None:
        self.address = f"http://{_HOST}:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, {"Content-Type": "application/json"})
        with self._opener.open(request, timeout=_LONGEST_WAIT_SECONDS) as response:
            return json.load(response)

    def answer_row(self, request: Request, new_tokens: int) -> RowAnswers | None:
        content = request.record.content
        asked = [request.asked]
        expected = None
        if request.is_labelled and isinstance(content, Chat):
            asked = [Chat(content.turns[:index], content.tools) for index in content.answers()]
            expected = [self._expected(content, index) for index in content.answers()]
        elif request.is_labelled and not isinstance(content, Chat):
            expected = content[-1:]
        try:
            written = [self._answer(each, new_tokens) for each in asked]
        except urllib.error.HTTPError as error:
            reason = json.load(error)["error"]
            if reason["type"] == "exceed_context_size_error":
                return None
            raise TaperedError(
                f"{_PROGRAM} refused row {request.number}: {reason['message']:.200} Correct it."
            ) from error
        return RowAnswers(written, expected) if written else None

    def _answer(self, asked: str | Chat, new_tokens: int) -> Written:
        if isinstance(asked, Chat):
            tools = {"tools": asked.tools} if asked.tools else {}
            asked = self.call("/apply-template", {"messages": asked.turns, **tools})["prompt"]
        try:
            reply = self.call("/completion", {"prompt": asked, "n_predict": new_tokens, "temperature": 0})
        except urllib.error.HTTPError as error:
            if error.code != 500:
                raise
            # So it fails on an answer that is not valid UTF-8. A client would get this too, so it counts as wrong.
            return Written(f"[{_PROGRAM} failed: {json.load(error)['error']['message']:.200}]")
        return Written(reply["content"], None if reply["stop_type"] == "limit" else "")

    def _expected(self, chat: Chat, index: int) -> str:
        turn = chat.turns[index]
        if not turn.keys() & {"tool_calls", "reasoning_content"}:
            return turn["content"]
        prompt = self._template.render(chat.turns[:index], chat.tools, ask=True)
        return self._template.answer_after(prompt, chat, index).removesuffix(self._template.plain_ending)

    @cached_property
    def _template(self) -> ChatTemplate:
        """The file's, to write out what it should answer. No tokens are needed for that."""
        properties = self.call("/props")
        given = {name: properties[name] for name in ("chat_template", "bos_token", "eos_token")}
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        return ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=empty, **given))


@contextlib.contextmanager
def _running(file: Path, context: int) -> Iterator[_Server]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    options = {
        "--model": file.resolve(),
        "--host": _HOST,
        "--port": port,
        "--parallel": _SLOTS,
        "--ctx-size": _SLOTS * context,
        "--threads": torch.get_num_threads(),
        "--threads-http": _SLOTS + 2,
        "--cache-ram": 0,
    }
    command = [_PROGRAM, *(str(word) for option in options.items() for word in option)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            server = _Server(port)
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise TaperedError(f"{_PROGRAM} cannot load {file}: {_cause(log.read())} Export it again.")
                time.sleep(_POLL_SECONDS)
            yield server
        finally:
            process.kill()


def _is_ready(server: _Server) -> bool:
    try:
        server.call("/health")
    except OSError:
        return False
    return True


def _cause(log: bytes) -> str:
    lines = log.decode(errors="replace").strip().splitlines() or ["it said nothing"]
    errors = [line for line in lines if "error" in line or "invalid" in line]
    return f"{(errors or lines[-1:])[0].strip()[:200].rstrip('.')}."
