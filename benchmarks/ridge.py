"""The generalization ridge: make the synthetic task, fine-tune on it, and print our table beside the reported one."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

import tapered
from tapered.analysis import fit_residual_scales, read_examples
from tapered.checkpoint.loading import load_model, load_tokenizer
from tapered.devices import pick_device
from tapered.surgery.rebuilding import unshare_weights
from tapered.training import TaperedTrainer
from tapered.training.resuming import last_whole_checkpoint

from .measuring import hardware, table

ELEMENTS, NOISE, ID_MODULUS = 10, 100, 13
# Depth: information, ID and OOD accuracy in percent, as reported by Chang, Deng and Chen for GPT-2 Small.
REPORTED = {6: "0.0185, 0, 0", 10: "0.2721, 53.4, 56.9", 11: "0.2475, 79.2, 52.7", 12: "0.0188, 93.2, 50.0"}


def make_row(rng: random.Random, modulus: int) -> dict[str, Any]:
    """Elements such as " 3_57": a signal, (s_0 + t d) mod K, and noise. The answer is the last signal."""
    first, step = rng.randrange(modulus), rng.randrange(1, modulus)
    *signals, answer = ((first + t * step) % modulus for t in range(ELEMENTS))
    prompt, spans = "", []
    for signal in signals:
        spans.append([len(prompt) + 1, len(prompt) + 1 + len(str(signal))])
        prompt += f" {signal}_{rng.randrange(NOISE)}"
    return {"prompt": f"{prompt} ", "answer": str(answer), "signal": spans}


def fine_tune(args: argparse.Namespace, rng: random.Random) -> None:
    """The loss is on the signals that can be worked out, from the third on. Scoring the noise would teach nothing."""
    tokenizer, model = load_tokenizer(args.model), unshare_weights(load_model(args.model, torch.float32))
    rows = [make_row(rng, ID_MODULUS) for _ in range(args.steps * args.batch)]
    ids = torch.tensor(tokenizer([row["prompt"] + row["answer"] for row in rows]).input_ids)
    scored = torch.arange(6, ids.shape[1], 3)  # an element is three tokens

    class SignalTrainer(TaperedTrainer):
        def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
            batch = inputs["input_ids"]
            logits = model(batch[:, :-1], logits_to_keep=scored.to(batch.device) - 1, use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, scored].flatten())

    settings = TrainingArguments(
        str(args.out / "checkpoints"),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=1e-4,
        warmup_steps=0.05,
        save_steps=0.1,
        save_total_limit=1,
        logging_steps=25,
        report_to="none",
        use_cpu=pick_device(args.device).type == "cpu",
    )
    trainer = SignalTrainer(model, settings, train_dataset=[{"input_ids": row} for row in ids])
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(args.out / "checkpoints"))
    tokenizer.save_pretrained(args.out / "model")
    model.save_pretrained(args.out / "model")


def fit_scales(args: argparse.Namespace, data: str) -> list[str]:
    """A longer fit than the report's, so that the scales can settle."""
    model = load_model(args.out / "model", torch.float32).to(pick_device(args.device))
    examples = read_examples(args.out / f"{data}.jsonl", load_tokenizer(args.model), model.config, 200)
    return [f"{scale:.2f}" for scale in fit_residual_scales(model, examples, steps=60).scales]


def describe(results: dict[str, Any], args: argparse.Namespace) -> str:
    shifted = results["ood"]
    columns = {
        "I, before the norm": [f"{value:.4f}" for value in results["readouts"]["raw"]],
        "I, after it": [f"{value:.4f}" for value in results["readouts"]["normed"]],
        "shuffled, before it": [f"{value:.4f}" for value in results["shuffled_information"]],
        "ID %": [f"{100 * value:.1f}" for value in results["exit_accuracy"]],
        "OOD %": [f"{100 * value:.1f}" for value in shifted["exit_accuracy"]],
        "ID scale": fit_scales(args, "id"),
        "OOD scale": fit_scales(args, "ood"),
    }
    rows = [[k, *row, REPORTED.get(k, "")] for k, row in enumerate(zip(*columns.values(), strict=True), 1)]
    return table(["depth", *columns, "reported I, ID %, OOD %"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="one with GPT-2's tokenizer")
    parser.add_argument("--out", type=Path, default=Path("runs/ridge"))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--device")
    args = parser.parse_args()
    rng, others = random.Random(0), [modulus for modulus in range(5, 26) if modulus != ID_MODULUS]
    args.out.mkdir(parents=True, exist_ok=True)
    for name, moduli in (("id", [ID_MODULUS]), ("ood", others)):
        rows = (json.dumps(make_row(rng, rng.choice(moduli))) + "\n" for _ in range(200))
        (args.out / f"{name}.jsonl").write_text("".join(rows))
    if not (args.out / "model" / "model.safetensors").exists():
        fine_tune(args, rng)
    options = {"ood_data": args.out / "ood.jsonl", "samples": 200, "device": args.device, "overwrite": True}
    analysis = tapered.analyze(args.out / "model", args.out / "report", args.out / "id.jsonl", **options)
    print(f"{hardware(pick_device(args.device))}\n\n{describe(analysis.results, args)}\n{analysis}")


if __name__ == "__main__":
    main()
