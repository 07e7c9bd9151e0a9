"""How many of a chat model's right answers to simple questions its conversions keep.

An answer is right if one of the question's `answers` is among the words of its first tokens, whatever else it says. The
questions in facts.jsonl were written by a model for this check. Never choose a setting on them.
"""

import argparse
import re
from pathlib import Path

import torch

from tapered.checkpoint.loading import load_model, load_tokenizer
from tapered.conversion.sample_answers import greedy_answers
from tapered.devices import CPU

from .measuring import append_run, read_runs, table

_NEW_TOKENS = 48


def is_right(text: str, answers: list[str]) -> bool:
    return any(re.search(rf"\b{re.escape(answer)}\b", text, re.IGNORECASE) for answer in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("converted", nargs="+")
    parser.add_argument("--questions", type=Path, default=Path(__file__).with_name("facts.jsonl"))
    parser.add_argument("--record", type=Path, help="where to append each model's answers")
    args = parser.parse_args()
    facts = read_runs(args.questions)
    questions = [fact["question"] for fact in facts]

    right = {}
    for name in (args.source, *args.converted):
        texts = greedy_answers(load_model(name, torch.float32), load_tokenizer(name), questions, _NEW_TOKENS, CPU)
        right[name] = {index for index, fact in enumerate(facts) if is_right(texts[index] or "", fact["answers"])}
        if args.record:
            append_run(args.record, {"name": Path(name).name, "right": sorted(right[name]), "answers": texts})
    before = right[args.source]
    rows = [
        [name, len(after), len(after & before), f"{len(after & before) / len(before):.2f}"]
        for name, after in right.items()
    ]
    print(table(["model", f"right of {len(facts)}", "of the source's", "share kept"], rows))


if __name__ == "__main__":
    main()
