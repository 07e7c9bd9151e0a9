"""The rows that a healing trains on, as a file, so that a control can be given the same."""

import json
from pathlib import Path

from tapered.checkpoint.source import Source
from tapered.conversion.corpora.varying import Variations
from tapered.conversion.healing.steps import Steps
from tapered.data import read_task_rows
from tapered.data.examples import IGNORED


def write_healing_rows(model: str | Path, rows: Path, out: Path, tokens: int, is_varied: bool) -> None:
    """Write the steps of a healing of `model` on this many tokens, as rows of text."""
    source = Source(model)
    tokenizer = source.tokenizer
    examples = read_task_rows(rows, tokenizer, source.config, None)
    vary = Variations(examples, tokenizer, source.config.max_position_embeddings).of if is_varied else None
    steps = Steps(examples, tokens, seed=0, vary=vary)
    with out.open("w") as file:
        for step in range(steps.count):
            for position in range(steps.size):
                row = steps.row(step, position)
                is_prompt = row["labels"] == IGNORED
                prompt = tokenizer.decode(row["input_ids"][is_prompt], skip_special_tokens=True)
                answer = tokenizer.decode(row["input_ids"][~is_prompt], skip_special_tokens=True)
                file.write(json.dumps({"prompt": prompt, "completion": answer}) + "\n")
