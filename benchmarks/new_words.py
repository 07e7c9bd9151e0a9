"""Exact match on the rows whose answers copy a word that the training rows lack, and on the other rows.

A trimmed vocabulary splits such words, and a small model has never seen them, so this is where it should lose most.
"""

import argparse
import json
import re
from pathlib import Path

import tapered

from .measuring import table
from .rows import Row


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def by_new_words(rows: list[Row], training_rows: list[Row]) -> dict[str, list[Row]]:
    known = {word for row in training_rows for word in words(row["prompt"])}
    groups: dict[str, list[Row]] = {"with a new word": [], "without": []}
    for row in rows:
        copied = words(row["prompt"]) & words(row["completion"])
        groups["without" if copied <= known else "with a new word"].append(row)
    return groups


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the rows that they were tuned and healed on")
    parser.add_argument("--test", type=Path, required=True, help="rows to report")
    args = parser.parse_args()
    groups = by_new_words(read_rows(args.test), read_rows(args.data))
    lines = []
    for checkpoint in args.checkpoints:
        results = [tapered.evaluate(checkpoint, rows, answers_only=True) for rows in groups.values()]
        scores = [f"{100 * result.exact_match:.1f} ± {100 * result.exact_match_error:.1f}" for result in results]
        lines.append([checkpoint.name, *scores])
    print(table(["run", *(f"{name}, {len(rows)} rows" for name, rows in groups.items())], lines))


if __name__ == "__main__":
    main()
