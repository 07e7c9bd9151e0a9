"""Where to exit and where to cut. It rests on measured loss and answers, never on the information estimate."""

import shlex
from dataclasses import dataclass
from typing import Any

_KEPT_SHARE = 0.97  # of full depth's exact match, which an advised exit must keep


@dataclass(frozen=True)
class Advice:
    title: str
    text: str
    command: str | None = None


def advise(results: dict[str, Any]) -> list[Advice]:
    return [_cheapest_exit(results), _exit_under_shift(results), _slack(results)]


def _command(verb: str, results: dict[str, Any], *arguments: object) -> str:
    name = results["model"]
    if results.get("has_own_code"):
        arguments += ("--trust-remote-code",)
    if results.get("is_task") and verb in ("convert", "train"):
        arguments += ("--data", "ROWS", "--answers-only")
    return shlex.join(["tapered", verb, f"./{name}" if name.startswith("-") else name, *map(str, arguments)])


def _use_exit(results: dict[str, Any], depth: int) -> str:
    if results["dwa_weights"] is None and not results.get("has_own_code"):
        return _command("export", results, f"depth-{depth}", "--depth", depth)
    return _command("generate", results, "Once upon a time", "--depth", depth)  # these may not export


def _keeps_answers(measured: dict[str, Any], depth: int) -> bool:
    """A small loss for each token can still spoil most answers."""
    matches = measured.get("exact_match")
    return matches is None or matches[depth - 1] >= _KEPT_SHARE * matches[-1]


def _cheapest_exit(results: dict[str, Any]) -> Advice:
    title = "The cheapest exit"
    losses = results["exit_loss"]
    tolerance = results["tolerance"]
    matches = results.get("exact_match")
    standard = f"within {tolerance:g} nats of full depth"
    if matches is not None:
        standard += f" with {_KEPT_SHARE} of its exact match"
    close = [depth for depth, loss in enumerate(losses, 1) if loss - losses[-1] <= tolerance]
    depth = next(depth for depth in close if _keeps_answers(results, depth))
    if depth < len(losses):
        added = losses[depth - 1] - losses[-1]
        error = results["added_loss_error"][depth - 1]
        share = results["flops_per_token"][depth - 1] / results["flops_per_token"][-1]
        text = (
            f"Depth {depth} of {len(losses)} is the first {standard}: it adds "
            f"{added:.3f} ± {error:.3f}, for {share:.0%} of the arithmetic."
        )
        if matches is not None:
            text += f" It answers {matches[depth - 1]:.0%} of the rows exactly, against {matches[-1]:.0%}."
        return Advice(title, text, _use_exit(results, depth))

    text = f"No early exit is {standard}, so keep all {len(losses)} layers."
    if results["exit_lens"]:
        data = () if results.get("is_task") else ("--data", "TEXT")
        command = _command("train", results, "telescopic", "--depth-sampler", "uniform", *data)
        return Advice(title, f"{text} Telescopic training can improve the exits.", command)
    command = _command("convert", results, "with-lens", "--schedule", "keep", "--exit-lens")
    return Advice(title, f"{text} A lens improves the exits and leaves full depth as it is.", command)


def _exit_under_shift(results: dict[str, Any]) -> Advice:
    title = "The best exit under shift"
    shifted = results["ood"]
    if shifted is None:
        return Advice(title, "Not measured. Give --ood-data: text of a kind that the model was not tuned for.")
    losses = shifted["exit_loss"]
    usable = [depth for depth in range(1, len(losses) + 1) if _keeps_answers(shifted, depth)]
    depth = min(usable, key=lambda depth: losses[depth - 1])
    if depth == len(losses):
        return Advice(title, f"Full depth is the best on the shifted data too, at {losses[-1]:.3f} nats.")
    gain = losses[-1] - losses[depth - 1]
    error = shifted["added_loss_error"][depth - 1]
    doubt = " That is within the noise." if gain < 2 * error else ""
    text = f"On the shifted data, depth {depth} beats full depth by {gain:.3f} ± {error:.3f} nats.{doubt}"
    return Advice(title, text, _use_exit(results, depth))


def _slack(results: dict[str, Any]) -> Advice:
    rises = results["mlp_slack"]
    cheapest = sorted(sorted(range(len(rises)), key=rises.__getitem__)[: max(1, len(rises) // 4)])
    text = (
        f"The MLPs that matter least are at depth {', '.join(str(index + 1) for index in cheapest)}: removing one "
        f"changes the loss by at most {max(rises[index] for index in cheapest):+.3f} nats, against {max(rises):+.3f} "
        "for the one that matters most. "
        "Cuts in several layers add up. The measured schedule weighs them, and reports what the result lost."
    )
    command = _command("convert", results, "smaller", "--schedule", "measured", "--budget", "0.85")
    if results.get("is_task"):
        command = _command("convert", results, "smaller", "--size", "0.5", "--heal-tokens", "400000")
    return Advice("The layers with slack", text, command)
