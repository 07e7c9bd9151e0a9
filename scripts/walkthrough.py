"""Runs the commands of a walk-through in docs/, and puts what they print into the page.

The folder keeps each output, so a second run only runs the commands that are new.
"""

import argparse
import contextlib
import json
import re
import subprocess
from pathlib import Path

# A `$` line with its continuations, and then its output.
STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)


def run(command: str, folder: Path, servers: contextlib.ExitStack) -> str:
    """Returns standard output. A command that ends in & runs until `servers` closes."""
    if command.endswith("&"):
        server = servers.enter_context(subprocess.Popen(["bash", "-c", f"exec {command[:-1]}"], cwd=folder))
        servers.callback(server.kill)
        return ""
    shell = ["bash", "-o", "pipefail", "-c", command]
    return subprocess.run(shell, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("folder", type=Path, help="to work in; it needs examples/ and any text that the page names")
    args = parser.parse_args()
    record = args.folder / f"{args.page.stem}.json"
    printed = json.loads(record.read_text()) if record.exists() else {}
    with contextlib.ExitStack() as servers:
        for command, _ in STEP.findall(args.page.read_text()):
            if command not in printed or command.endswith("&"):
                printed[command] = run(command, args.folder, servers)
                record.write_text(json.dumps(printed, indent=1))
    args.page.write_text(STEP.sub(lambda step: f"$ {step[1]}\n{printed.get(step[1], step[2])}", args.page.read_text()))


if __name__ == "__main__":
    main()
