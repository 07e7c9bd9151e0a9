"""What a user could do instead of shrinking: tune a small stock model, tune the source for longer, or cut only MLPs.

Each control sees as many tokens as tuning and healing together. A run is appended to --record as it ends, and is never
repeated, so several of these commands can share the work. Learning rates are compared on the validation rows.
"""

import argparse
import hashlib
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import tapered
from tapered.devices import has_fast_bfloat16, pick_device

from .healing_rows import write_healing_rows
from .layer_tuning import tune_layers
from .measuring import hardware, processor_minutes, read_runs, record_new_runs

SOURCE = "HuggingFaceTB/SmolLM2-135M"
ROWS_PER_STEP = 16
HEAL_TOKENS = 1_000_000
RECORDS = Path(__file__).with_name("records")
_PYTHIA_31M = "EleutherAI/pythia-31m"
_PYTHIA_70M = "EleutherAI/pythia-70m"
_SAVE_STEPS = 50


@dataclass(frozen=True)
class Tuned:
    """A model that is tuned in one schedule, on one pass over the rows and on the rows of a healing.

    Args:
        model: A stock model, or an earlier run.
        more_tokens: Of the healing. They are counted with the source's tokenizer, so every model gets the same rows.
        is_varied: Rows that come round again are varied, as a healing with --cut varies them.
        has_first_pass: False for a model that has had that pass already.
        from_scratch: Only the model's shape and tokenizer are used.
        layers_only: The embeddings and the head do not train, as in a healing.
        is_mixed: Matrix products are in bfloat16 where that is fast, as in a healing.
    """

    model: str
    learning_rate: float
    more_tokens: int = HEAL_TOKENS
    is_varied: bool = True
    has_first_pass: bool = True
    from_scratch: bool = False
    layers_only: bool = False
    is_mixed: bool = False

    def make(self, rows: Path, out: Path) -> None:
        files = [rows] if self.has_first_pass else []
        if self.more_tokens:
            files.append(out.with_name(f"{out.name}-rows.jsonl"))
            write_healing_rows(SOURCE, rows, files[-1], self.more_tokens, self.is_varied)
        source = out.with_name(self.model) if self.model in CONTROLS else self.model
        settings = {
            "learning_rate": self.learning_rate,
            "per_device_train_batch_size": ROWS_PER_STEP,
            "save_steps": _SAVE_STEPS,
            "bf16": self.is_mixed and has_fast_bfloat16(pick_device(None)),
        }
        if self.layers_only:
            tune_layers(source, out, files, **settings)
        else:
            options = {"from_scratch": self.from_scratch, "schedule": "keep", "answers_only": True, "resume": True}
            tapered.train(source, out, files, **options, **settings)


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
    "tuned-longer": Tuned("tuned", 5e-4, has_first_pass=False, layers_only=True, is_mixed=True),
    "mlps-only-0.3": Shrunk(0.3),
    **{f"all-{size}": Shrunk(size, "all") for size in (0.25, 0.15, 0.08, 0.04)},
    **{f"all-0.15-seed-{seed}": Shrunk(0.15, "all", seed=seed) for seed in (1, 2)},
    "all-0.08-halved": Shrunk(0.08, "mlp,attention,layers,vocabulary,hidden"),
    "all-0.04-wide": Shrunk(0.04, "mlp,attention,layers,vocabulary"),
    "all-0.08-short": Shrunk(0.08, "all", heal_tokens=400_000),
    **{f"pythia-31m-plain-{rate:.0e}": Tuned(_PYTHIA_31M, rate, is_varied=False) for rate in (1e-4, 3e-4)},
    **{
        f"pythia-31m-layers-{rate:.0e}": Tuned(_PYTHIA_31M, rate, layers_only=True) for rate in (3e-5, 1e-4, 3e-4, 1e-3)
    },
    **{f"pythia-70m-layers-{rate:.0e}": Tuned(_PYTHIA_70M, rate, layers_only=True) for rate in (1e-5, 3e-5, 1e-4)},
    **{
        f"random-weights-{rate:.0e}": Tuned("all-0.15", rate, from_scratch=True, is_mixed=True)
        for rate in (3e-4, 1e-3, 3e-3)
    },
}


def stock_model_of(name: str) -> str:
    """The stock model that this run started from, through any earlier runs."""
    control = CONTROLS[name]
    start = control.model if isinstance(control, Tuned) else "tuned"
    return stock_model_of(start) if start in CONTROLS else start


def score(checkpoint: Path, rows: Path) -> dict[str, float]:
    result = tapered.evaluate(checkpoint, rows, answers_only=True)
    return {"exact_match": result.exact_match, "error": result.exact_match_error, "loss": result.loss}


def digest(rows: Path) -> str:
    return hashlib.sha256(rows.read_bytes()).hexdigest()[:16]


def shape_of(model: PreTrainedModel) -> dict[str, Any]:
    shape = {field: getattr(model.config, field) for field in ("widths", "kv_heads_per_layer", "vocab_size")}
    return {"parameters": model.num_parameters(), "shape": shape}


def run(name: str, args: argparse.Namespace) -> dict[str, Any]:
    control, out = CONTROLS[name], args.work / name
    started = time.monotonic()
    minutes = processor_minutes(lambda: control.make(args.data, out), out)
    clock_minutes = round((time.monotonic() - started) / 60, 1)
    return {
        "name": name,
        "settings": asdict(control),
        "rows": digest(args.data),
        **shape_of(AutoModelForCausalLM.from_pretrained(out)),
        "valid": score(out, args.valid),
        "test": score(out, args.test),
        "processor_minutes": minutes,
        "clock_minutes": None if minutes is None else clock_minutes,
        "threads": torch.get_num_threads(),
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
    if any(recorded["rows"] != digest(args.data) for recorded in read_runs(args.record)):
        parser.error(f"{args.record} has runs on other rows than {args.data}. Give another --record")
    args.work.mkdir(parents=True, exist_ok=True)
    record_new_runs(args.record, args.controls, lambda name: run(name, args))


if __name__ == "__main__":
    main()
