"""`tapered analyze`."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..aliases import Model, Name
from ..checkpoint.output import check_output, staged
from ..checkpoint.source import Source
from ..data import Data, DataLike, local_paths
from ..devices import pick_device, pick_dtype
from ..errors import TaperedError, check_count, require
from ..inference.cost import depth_costs
from ..progress import progress
from .ablation import fit_residual_scales, mlp_slack
from .advice import advise
from .examples import Example, read_examples
from .exits import exit_scores, probe_accuracy
from .mixing import dwa_weights, novelty, signal_attention
from .plots import describe_ridge
from .profiles import decoding_profile, incremental_gain, information_profile
from .report import render
from .states import READOUTS, collect_states

_DECODING_STEPS = 8
_SLACK_TOKENS = 768  # slack takes a pass for each layer, so it reads only some of the examples
_MEASURES = 5  # of each data set
Step = Callable[..., Any]  # runs a measure, and moves the bar


@dataclass(frozen=True)
class Analysis:
    """`results` is what `results.json` in the folder `out` holds. It prints as the advice."""

    results: dict[str, Any]
    out: str

    def __str__(self) -> str:
        lines = []
        for advice in self.results["advice"]:
            lines += [f"{advice['title']}. {advice['text']}", *([f"    {advice['command']}"] * bool(advice["command"]))]
        return "\n".join(
            [*lines, describe_ridge(self.results["profile"]), f"Wrote report.html and results.json in {self.out}"]
        )


def analyze(
    name: Name,
    out: Name,
    data: DataLike,
    *,
    ood_data: DataLike | None = None,
    samples: int = 100,
    seq_len: int | None = None,
    tolerance: float = 0.1,
    readout: str = "raw",
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
) -> Analysis:
    """Measure every depth of a checkpoint, and write `results.json` and `report.html` in `out`.

    Args:
        name: A Hub name or a folder. `revision` and `subfolder` are as in `from_pretrained`.
        trust_remote_code: Run the code that the checkpoint carries, which only a registered family needs.
        data: Running text, or rows with a prompt and an answer. `ood_data` is the same, from another distribution.
        samples: The examples to draw from each with `seed`, of up to `seq_len` tokens.
        tolerance: The loss in nats that the advised exit may add.
        readout: Where states are read: "raw", "normed" or "paper".
        device: The default is a GPU if there is one. `dtype` is that of the arithmetic, by default float32.
        overwrite: Allow `out` to hold files. Only the two are replaced.
    """
    require("matplotlib", extra="plots")
    folder = check_output(out, [Path(name, subfolder or ""), *local_paths(data), *local_paths(ood_data)], overwrite)
    if not 0 <= tolerance < math.inf:
        raise TaperedError(f"tolerance is {tolerance}. Give a finite number of nats, at least 0.")
    check_count("seed", seed, low=0, high=2**32 - 1)
    place, source = (
        pick_device(device),
        Source(name, pick_dtype(dtype, torch.float32), revision, subfolder, trust_remote_code=trust_remote_code),
    )
    sets = [Data.of(text) for text in (data, ood_data) if text is not None]
    examples = [read_examples(text, source.tokenizer, source.config, samples, seq_len, seed) for text in sets]
    model = source.model.to(place)

    with staged(folder, overwrite) as result, progress("Analysing", total=_MEASURES * len(sets) + 3) as bar:

        def step(measure: Callable[..., Any], *args: object, **kwargs: object) -> Any:
            value = measure(*args, **kwargs)
            bar.update()
            return value

        measured, *shifted = (
            {"data": str(text)} | _measure_data(model, group, readout, seed, step)
            for text, group in zip(sets, examples, strict=True)
        )
        results = {"model": str(name), "readout": readout, "tolerance": tolerance} | measured
        results |= _measure_model(model, examples[0], readout, seed, step) | {"ood": shifted[0] if shifted else None}
        results["advice"] = [asdict(advice) for advice in advise(results)]
        result.mkdir()
        (result / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
        (result / "report.html").write_text(render(results), encoding="utf-8")
    return Analysis(results, str(out))


def _measure_data(model: Model, examples: Sequence[Example], readout: str, seed: int, step: Step) -> dict[str, Any]:
    """What is measured both in and out of distribution."""
    states = step(collect_states, model, examples)
    profile = step(information_profile, model, states, readout, seed)
    scores, (probe, majority) = step(exit_scores, model, states), step(probe_accuracy, states)
    return {
        "examples": len(examples),
        "scored_tokens": len(states.targets),
        "information": profile.information,
        "shuffled_information": profile.shuffled,
        "exit_loss": scores.loss,
        "added_loss_error": scores.added_loss_error,
        "exit_accuracy": scores.accuracy,
        "probe_accuracy": probe,
        "majority_accuracy": majority,
        "profile": asdict(profile),
        "readouts": {kind: information_profile(model, states, kind, seed).information for kind in READOUTS},
        "incremental_gain": asdict(incremental_gain(model, states, readout, seed)),
        "residual_scales": asdict(step(fit_residual_scales, model, examples, seed=seed)),
        "signal_attention": signal_attention(model, examples) if any(e.signal for e in examples) else None,
    }


def _measure_model(model: Model, examples: Sequence[Example], readout: str, seed: int, step: Step) -> dict[str, Any]:
    config = model.config
    tokens = sum(len(example.prompt) + len(example.answer) for example in examples)
    some = examples[:: max(1, min(tokens // _SLACK_TOKENS, len(examples) // 8))]
    steps = min(_DECODING_STEPS, config.max_position_embeddings - max(len(example.prompt) for example in examples))
    return {
        "widths": config.widths,
        "has_own_code": config.family.kind == "registered",
        "exit_lens": config.exit_lens,
        "guess_loss": math.log(config.vocab_size),
        "flops_per_token": [cost.flops_per_token for cost in depth_costs(model)],
        "decoding": [asdict(p) for p in step(decoding_profile, model, examples, steps, readout, seed=seed)],
        "mlp_slack": step(mlp_slack, model, some),
        "novelty": step(novelty, model, some),
        "dwa_weights": dwa_weights(model),
    }
