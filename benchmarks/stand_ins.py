"""Models with random weights, in the shapes and vocabularies of the runs that `benchmarks.controls` has recorded.

Speed does not depend on the weights' values, so `benchmarks.sizes --time` can take these, with no training.
"""

import argparse
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from tapered.aliases import Config
from tapered.checkpoint.source import Source
from tapered.configuration.counting import total_parameters
from tapered.configuration.hidden_size import halved
from tapered.conversion.corpora.corpus import count_rows_with_tokens
from tapered.conversion.trimming import Trimming
from tapered.data import read_task_rows
from tapered.families.configs import with_layers

from .controls import RECORDS, stock_model_of
from .measuring import read_runs
from .sizes import best_runs


def recorded_config(source: Config, run: dict[str, Any]) -> Config:
    """Given the source's config, with the run's vocabulary. The number of parameters tells the hidden size."""
    widths = run["shape"]["widths"]
    config = with_layers(source, range(len(widths)))
    config.intermediate_size = widths
    config.kv_heads_per_layer = run["shape"]["kv_heads_per_layer"]
    if total_parameters(config) > run["parameters"]:
        config = halved(config)
    if total_parameters(config) != run["parameters"]:
        raise ValueError(f"The shape of {run['name']} does not give its {run['parameters']:,} parameters.")
    return config


def write_stand_in(stock_model: str | Path, run: dict[str, Any], rows: Path, out: Path) -> None:
    source = Source(stock_model)
    whole_vocabulary = source.config.vocab_size
    examples = read_task_rows(rows, source.tokenizer, source.config, None)
    counts = count_rows_with_tokens(examples, whole_vocabulary)
    trimming = Trimming(source.tokenizer, source.files, whole_vocabulary)
    trimmed = trimming.trim(source.model, counts, lambda useful: run["shape"]["vocab_size"])
    model, tokenizer = trimmed or (source.model, source.tokenizer)
    AutoModelForCausalLM.from_config(recorded_config(model.config, run)).save_pretrained(out)
    tokenizer.save_pretrained(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for them. A run that has a checkpoint there is passed over")
    parser.add_argument("--data", type=Path, required=True, help="the training rows, which choose the tokens")
    parser.add_argument("--record", type=Path, default=RECORDS / "snips.jsonl")
    args = parser.parse_args()
    for run in best_runs(read_runs(args.record)):
        if not (args.out / run["name"]).exists():
            write_stand_in(stock_model_of(run["name"]), run, args.data, args.out / run["name"])


if __name__ == "__main__":
    main()
