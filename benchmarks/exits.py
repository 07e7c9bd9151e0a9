"""Loss against measured decoding time at every depth, and the gain from self-speculative decoding."""

import argparse
import functools
import math
import statistics
from typing import Any

import torch

from tapered.analysis.plots import new_axes
from tapered.checkpoint.loading import load_model, load_tokenizer
from tapered.data import read_task_rows
from tapered.data.examples import IGNORED, Examples
from tapered.devices import pick_device
from tapered.inference.losses import exit_losses, score_labels

from .measuring import hardware, interleave, ratio, table
from .protocol import WINDOWS, windows

TIMED_TOKENS, WRITTEN_TOKENS = 6, 32


def write(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> torch.Tensor:
    settings = {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings | options)


def loss_against_time(model: Any, text: torch.Tensor, plot: str) -> str:
    depths = range(1, model.config.num_hidden_layers + 1)
    loss = exit_losses(model, text.split(2), depths)
    jobs = {str(k): functools.partial(write, model, text[:1, :1], TIMED_TOKENS, exit_depth=k) for k in depths}
    times = [1000 * statistics.median(seconds) / TIMED_TOKENS for seconds in interleave(jobs, 9).values()]
    axes = new_axes("loss, in nats", "milliseconds for each decoded token")
    axes.plot(times, list(loss.values()), marker="o", markersize=3)
    for depth in (1, *depths[4::5]):
        axes.annotate(f"{depth}", (times[depth - 1], loss[depth]), xytext=(4, 5), textcoords="offset points")
    axes.figure.savefig(plot, dpi=130)
    rows = [[k, f"{loss[k]:.3f}", f"{math.exp(loss[k]):.1f}", f"{times[k - 1]:.1f}"] for k in depths]
    return table(["depth", "loss", "perplexity", "ms a token"], rows)


@torch.no_grad()
def agreement(model: Any, written: torch.Tensor, depth: int) -> float:
    """How often an exit picks the token that full depth wrote, which is the chance of a round's first draft."""
    logits = model(written[:, :-1], exit_depth=depth, logits_to_keep=WRITTEN_TOKENS).logits
    return (logits.argmax(-1) == written[:, -WRITTEN_TOKENS:]).float().mean().item()


def speculation(model: Any, prompts: torch.Tensor, drafts: list[int]) -> str:
    def run(**options: Any) -> torch.Tensor:
        return torch.cat([write(model, prompt[None], WRITTEN_TOKENS, **options) for prompt in prompts])

    layers, rows = model.config.num_hidden_layers, []
    jobs = {"plain": run} | {str(k): functools.partial(run, assistant_early_exit=k) for k in drafts}
    times, expected = interleave(jobs, 3), run()
    for depth in drafts:
        depths_run: list[int] = []
        with model.register_forward_hook(lambda *_, seen=depths_run: seen.append(model.config.num_hidden_layers)):
            is_same = torch.equal(run(assistant_early_exit=depth), expected)
        # Each full pass gives one token of its own, and the rest were drafted.
        accepted = (len(prompts) * WRITTEN_TOKENS - depths_run.count(layers)) / depths_run.count(depth)
        first = f"{agreement(model, expected, depth):.0%}"
        rows.append([depth, f"{ratio(times['plain'], times[str(depth)]):.2f}", f"{accepted:.0%}", first, is_same])
    return table(["draft depth", "speed over plain", "drafts accepted", "exit agrees", "same text"], rows)


def speculation_on_answers(model: Any, rows: Examples, drafts: list[int]) -> str:
    """Each row's prompt is answered up to the end token."""
    prompts = [rows[i]["input_ids"][: (rows[i]["labels"] != IGNORED).int().argmax()] for i in range(len(rows))]
    end = model.generation_config.eos_token_id

    def run(**options: Any) -> list[list[int]]:
        return [write(model, p[None].to(model.device), 128, eos_token_id=end, **options)[0].tolist() for p in prompts]

    written: dict[str, list[list[int]]] = {}
    settings = {"plain": {}} | {str(k): {"assistant_early_exit": k} for k in drafts}
    times = interleave({name: lambda n=name: written.update({n: run(**settings[n])}) for name in settings}, 2)
    batch = {name: part.to(model.device) for name, part in rows.batch(range(len(rows))).items()}
    with torch.no_grad():
        picks = score_labels(model, batch["input_ids"], batch["labels"], [*drafts, model.config.num_hidden_layers])
    full = picks[model.config.num_hidden_layers][1]
    lines = [
        [
            k,
            f"{ratio(times['plain'], times[str(k)]):.2f}",
            f"{(picks[k][1] == full).float().mean():.0%}",
            written[str(k)] == written["plain"],
        ]
        for k in drafts
    ]
    return table(["draft depth", "speed over plain", "exit agrees", "same text"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    texts = parser.add_mutually_exclusive_group(required=True)
    texts.add_argument("--wiki", help="a file or a Hub data set")
    texts.add_argument("--answers", help="rows of a task, on eight of which drafts are timed")
    parser.add_argument("--plot", help="where to draw loss against time; without it, only drafts are timed")
    parser.add_argument("--draft", type=int, action="append", default=[])
    parser.add_argument("--device")
    args = parser.parse_args()
    device = pick_device(args.device)
    model = load_model(args.model, torch.float32).to(device)
    print(f"{hardware(device)}\n")
    if args.answers:
        rows = read_task_rows(args.answers, load_tokenizer(args.model), model.config, None)
        print(speculation_on_answers(model, rows.spread(8), args.draft))
        return
    text = windows(args.model, args.wiki, WINDOWS["wiki"]).to(device)
    if args.plot:
        print(loss_against_time(model, text, args.plot), flush=True)
    if args.draft:
        print(speculation(model, text[1::6, :32], args.draft))


if __name__ == "__main__":
    main()
