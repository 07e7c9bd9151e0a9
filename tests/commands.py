"""Runs the command line, in this process or in a fresh one."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import warnings
from dataclasses import dataclass
from pathlib import Path

from tapered.cli import run
from tapered.cli.parser import parse

LAUNCHER = [sys.executable, "-m", "tapered"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
WITHOUT_PACKAGE = "import sys; sys.modules['tapered'] = None\n"  # makes importing it fail


@dataclass
class Result:
    status: int
    out: str
    err: str


def attempt(*arguments):
    arguments, out, err = [str(argument) for argument in arguments], io.StringIO(), io.StringIO()
    handler, formatter = signal.getsignal(signal.SIGTERM), warnings.formatwarning
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = run(parse(arguments), arguments)
    except SystemExit as stop:
        status = stop.code
    finally:
        signal.signal(signal.SIGTERM, handler)
        warnings.formatwarning = formatter
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    result = attempt(*arguments)
    assert result.status == 0, result.err
    return result.out


def refuse(folder, *arguments):
    """Returns the message, having checked that it is short and that nothing under `folder` changed."""
    before = snapshot(folder)
    result = attempt(*arguments)
    assert result.status != 0 and not result.out
    assert snapshot(folder) == before
    message = result.err.splitlines()[-1]
    assert message.startswith("error: ") and len(message) < 600, result.err
    return message


def scores(model, text, *options):
    return json.loads(succeed("eval", model, "--data", text, "--samples", 8, "--seq-len", 32, "--json", *options))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def process(command, errors="strict", **environment):
    command = [str(part) for part in command]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, errors=errors, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def serving(command):
    """Starts a server of OpenAI's kind on loopback, and yields a function that posts to it."""
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        address = f"http://127.0.0.1:{port}{path if path.startswith('/') else f'/v1/{path}'}"
        with opener.open(urllib.request.Request(address, data, headers), timeout=60) as response:
            return json.load(response)

    with subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            for _ in range(900):
                assert server.poll() is None, "the server stopped"
                with contextlib.suppress(OSError):
                    ask("/health")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()
