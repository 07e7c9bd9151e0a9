"""What a user could do instead of shrinking: tune a small stock model, tune the source for longer, or cut only MLPs.

Each control sees as many tokens as tuning and healing together. A run is appended to --record as it ends, and is never
repeated, so several of these commands can share the work. Learning rates are compared on the validation rows.
"""

import argparse
import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered

from .measuring import append_run, hardware, read_runs

SOURCE = "HuggingFaceTB/SmolLM2-135M"
ROWS_PER_STEP = 16
HEAL_TOKENS = 1_000_000
RECORDS = Path(__file__).with_name("records")
_RATES = (1e-4, 3e-4, 1e-3, 3e-3)


@dataclass(frozen=True)
class Tuned:
    """A stock model, tuned for one pass over the rows and then for `more_tokens`, in one schedule.

    With `from_scratch`, `model` names an earlier run, whose shape and tokenizer get random weights.
    """

    model: str
    learning_rate: float
    more_tokens: int = HEAL_TOKENS
    from_scratch: bool = False

    def make(self, rows: Path, out: Path) -> None:
        # Tokens are counted with the source's tokenizer, so that every model takes the same steps over the same rows.
        row_count, token_count = count_rows_and_tokens(rows)
        passes = 1 + self.more_tokens / token_count
        tapered.train(
            out.with_name(self.model) if self.from_scratch else self.model,
            out,
            rows,
            from_scratch=self.from_scratch,
            schedule="keep",
            answers_only=True,
            learning_rate=self.learning_rate,
            per_device_train_batch_size=ROWS_PER_STEP,
            max_steps=math.ceil(passes * row_count / ROWS_PER_STEP),
            resume=True,
        )


@dataclass(frozen=True)
class Shrunk:
    """The tuned source, converted. With no `cut` it has narrower MLPs and fewer layers, and all else whole."""

    size: float
    cut: str | None = None
    seed: int = 0
    heal_tokens: int = HEAL_TOKENS

    def make(self, rows: Path, out: Path) -> None:
        tapered.convert_checkpoint(
            out.with_name("tuned"),
            out,
            size=self.size,
            cut=self.cut,
            seed=self.seed,
            data=rows,
            answers_only=True,
            heal_tokens=self.heal_tokens,
            overwrite=True,
        )


CONTROLS: dict[str, Tuned | Shrunk] = {
    "tuned": Tuned(SOURCE, 5e-4, more_tokens=0),
    "tuned-longer": Tuned(SOURCE, 5e-4),
    "mlps-only-0.3": Shrunk(0.3),
    **{f"all-{size}": Shrunk(size, "all") for size in (0.5, 0.25, 0.15, 0.08)},
    "all-0.15-seed-1": Shrunk(0.15, "all", seed=1),
    **{
        f"pythia-{size}-{rate:.0e}": Tuned(f"EleutherAI/pythia-{size}", rate)
        for size in ("31m", "70m")
        for rate in _RATES
    },
    **{f"random-weights-{rate:.0e}": Tuned("all-0.15", rate, from_scratch=True) for rate in _RATES},
}


def count_rows_and_tokens(rows: Path) -> tuple[int, int]:
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    records = [json.loads(line) for line in rows.read_text().splitlines()]
    texts = [record["prompt"] + record["completion"] + tokenizer.eos_token for record in records]
    return len(texts), sum(len(ids) for ids in tokenizer(texts).input_ids)


def score(checkpoint: Path, rows: Path) -> dict[str, float]:
    result = tapered.evaluate(checkpoint, rows, answers_only=True)
    return {"exact_match": result.exact_match, "error": result.exact_match_error, "loss": result.loss}


def run(name: str, args: argparse.Namespace) -> dict[str, Any]:
    control, out = CONTROLS[name], args.work / name
    started = time.process_time()
    control.make(args.data, out)
    seconds = time.process_time() - started
    model = AutoModelForCausalLM.from_pretrained(out)
    return {
        "name": name,
        "settings": asdict(control),
        "parameters": model.num_parameters(),
        "shape": {field: getattr(model.config, field) for field in ("widths", "kv_heads_per_layer", "vocab_size")},
        "valid": score(out, args.valid),
        "test": score(out, args.test),
        "processor_minutes": round(seconds / 60, 1),
        "hardware": hardware(torch.device("cpu")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("controls", nargs="+", choices=CONTROLS, metavar="CONTROL", help=", ".join(CONTROLS))
    parser.add_argument("--data", type=Path, required=True, help="rows to tune and heal on")
    parser.add_argument("--valid", type=Path, required=True, help="rows by which to choose a learning rate")
    parser.add_argument("--test", type=Path, required=True, help="rows to report")
    parser.add_argument("--work", type=Path, default=Path("runs/controls"), help="where the checkpoints go")
    parser.add_argument("--record", type=Path, default=RECORDS / "snips.jsonl")
    args = parser.parse_args()
    for name in args.controls:
        if name not in [recorded["name"] for recorded in read_runs(args.record)]:
            append_run(args.record, run(name, args))


if __name__ == "__main__":
    main()
