"""The time that healing takes for each row, with the rows' system prompt and without it.

Speed does not depend on the weights' values, so the students have the shapes that `plan` sketches, and random weights.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tapered.aliases import Model
from tapered.checkpoint.source import Source
from tapered.conversion import Options
from tapered.conversion.corpora.task import Task
from tapered.conversion.healing.steps import Steps
from tapered.conversion.healing.training import Healing
from tapered.devices import Compute

from .measuring import hardware, interleave, ratio_with_error, read_runs, table

STEPS = 12  # a prompt of 500 tokens is read anew at every sixth step, and this holds two such periods
SPARE_TOKENS = 10**7  # so that no checkpoint is saved on the way


def healing_of(source: Source, rows: list[dict], compute: Compute) -> Healing:
    task = Task(Options(data=rows, answers_only=True), source.config, source.tokenizer, compute)
    return Healing(source.model, task.objective, Steps(task.training, SPARE_TOKENS, seed=0), compute, task.prefix)


def heal(healing: Healing, student: Model, is_first_pass: bool) -> None:
    if is_first_pass:
        healing.teacher.known.clear()
    with tempfile.TemporaryDirectory() as folder:
        healing.train(student, range(student.config.num_hidden_layers), range(STEPS), True, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="labelled chats with one system prompt")
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.5, 0.15])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    source = Source(args.model)
    compute = Compute.pick()
    told = read_runs(args.data)
    untold = [{"messages": row["messages"][1:]} for row in told]
    healings = {"with": healing_of(source, told, compute), "without": healing_of(source, untold, compute)}
    assert healings["with"].steps.size == healings["without"].steps.size

    lines = []
    for size in args.sizes:
        config = Options(size=size, cut="mlp,attention,vocabulary").target(source.config)
        config.vocab_size = source.config.vocab_size  # the rows are in the source's tokens
        student = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for title, is_first_pass in (("first", True), ("later", False)):
            jobs = {name: functools.partial(heal, each, student, is_first_pass) for name, each in healings.items()}
            seconds = interleave(jobs, args.rounds)
            each_row = [f"{1000 * min(times) / STEPS / healings['with'].steps.size:.1f}" for times in seconds.values()]
            lines.append([size, title, *each_row, ratio_with_error(*seconds.values())])
    print(hardware(compute.device), end="\n\n")
    print(f"The rows share {len(healings['with'].prefix)} tokens, or without it {len(healings['without'].prefix)}.\n")
    print(table(["size", "pass over the rows", "ms a row, with", "without", "ratio"], lines))


if __name__ == "__main__":
    main()
