"""Runs exported folders in another runtime's own environment, where nothing of tapered is installed.

`python in_runtime.py RUNTIME JOBS.json RESULTS.json`. A job has a `folder`, token `prompts`, the `new` tokens to write,
and optionally `rounds` to time and `options` for the runtime. A result has the greedy `tokens`, their `logprobs`, the
`seconds` of each round, and the runtime's `version`.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Writer = Callable[[list[list[int]], int], list[list[tuple[int, float]]]]


def in_vllm(job: Job) -> tuple[Writer, Any]:
    from vllm import LLM, SamplingParams

    engine = LLM(job["folder"], trust_remote_code=True, enable_prefix_caching=False, **job.get("options", {}))

    def write(prompts: list[list[int]], new: int) -> list[list[tuple[int, float]]]:
        settings = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, logprobs=0)
        answers = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        pairs = (zip(answer.outputs[0].token_ids, answer.outputs[0].logprobs, strict=True) for answer in answers)
        return [[(token, scores[token].logprob) for token, scores in row] for row in pairs]

    return write, engine.get_tokenizer()


def in_mlx(job: Job) -> tuple[Writer, Any]:
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.generate import generate_step

    model, tokenizer = load(job["folder"], **job.get("options", {}))

    def write(prompts: list[list[int]], new: int) -> list[list[tuple[int, float]]]:
        steps = (generate_step(mx.array(ids), model, max_tokens=new) for ids in prompts)
        return [[(token, scores[token].item()) for token, scores in row] for row in steps]

    return write, tokenizer


def in_transformers(job: Job) -> tuple[Writer, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(job["folder"])

    @torch.no_grad()
    def write(prompts: list[list[int]], new: int) -> list[list[tuple[int, float]]]:
        rows: list[list[tuple[int, float]]] = [[] for _ in prompts]
        for ids, row in zip(prompts, rows, strict=True):
            for _ in range(new):
                logits = model(torch.tensor([ids + [token for token, _ in row]]), use_cache=False).logits[0, -1]
                row.append((int(logits.argmax()), float(logits.log_softmax(-1).max())))
        return rows

    return write, AutoTokenizer.from_pretrained(job["folder"])


def run(runtime: str, job: Job) -> dict[str, Any]:
    write, tokenizer = {"vllm": in_vllm, "mlx_lm": in_mlx, "transformers": in_transformers}[runtime](job)
    rows, seconds = write(job["prompts"], job["new"]), []
    for _ in range(job.get("rounds", 0)):
        started = time.perf_counter()
        write(job["prompts"], job["new"])
        seconds.append(time.perf_counter() - started)
    return {
        "tokens": [[token for token, _ in row] for row in rows],
        "logprobs": [[score for _, score in row] for row in rows],
        "encoded": tokenizer.encode(job.get("text", "")),
        "seconds": seconds,
        "version": import_module(runtime).__version__,
    }


if __name__ == "__main__":
    results = []
    for job in json.loads(Path(sys.argv[2]).read_text()):
        try:
            results.append(run(sys.argv[1], job))
        except Exception as error:  # the other jobs still tell something
            results.append({"error": repr(error)})
    Path(sys.argv[3]).write_text(json.dumps(results))
