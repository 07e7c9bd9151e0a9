"""Starts scripts/in_runtime.py in one of the environments that scripts/check_runtimes.sh makes."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

_WORKER = Path(__file__).parents[1] / "scripts" / "in_runtime.py"


def run_in(environments: Path, runtime: str, jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    programs = environments / runtime / "bin"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "jobs.json"), Path(folder, "results.json")
        asked.write_text(json.dumps(jobs, default=str))
        subprocess.run([programs / "python", _WORKER, runtime, asked, answered], env=variables, cwd=folder, check=True)
        return json.loads(answered.read_text())
