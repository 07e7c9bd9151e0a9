"""The sweep's tables and plot, made from runs.jsonl."""

import argparse
import statistics
from pathlib import Path

from tapered.analysis.plots import lines
from tapered.inference.losses import aulb

from .measuring import read_runs, table
from .sweep import ARMS, MIXERS, SEEDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("model_cards/runs.jsonl"))
    parser.add_argument("--plot", default="docs/images/sweep.png")
    args = parser.parse_args()
    runs = read_runs(args.runs)
    loss = {(run["arm"], run["seed"]): run["loss"] for run in runs}

    tuning = sorted((run["settings"]["learning_rate"], run["loss"][-1]) for run in runs if run["scored_on"] == "tuning")
    print(table(["learning rate", *(str(rate) for rate, _ in tuning)], [["loss", *(f"{x:.3f}" for _, x in tuning)]]))
    rows = []
    for arm in ARMS:
        paired = [loss[arm, seed][-1] - loss["uniform", seed][-1] for seed in SEEDS]
        rows.append(
            [
                arm,
                f"{statistics.mean(loss[arm, seed][-1] for seed in SEEDS):.3f}",
                f"{statistics.mean(paired):+.3f} ± {statistics.stdev(paired):.3f}",
                ", ".join(f"{difference:+.3f}" for difference in paired),
                f"{statistics.mean(aulb(loss[arm, seed]) for seed in SEEDS):.3f}",
            ]
        )
    print(table(["arm", "full-depth loss", "less uniform's, mean ± s.d.", "by seed", "AULB"], rows))
    pairs = {mixer: [loss[f"{mixer}-{arm}", 0][-1] for arm in ("uniform", "cosine")] for mixer in MIXERS}
    rows = [[mixer, f"{a:.3f}", f"{b:.3f}", f"{b - a:+.3f}"] for mixer, (a, b) in pairs.items()]
    print(table(["mixer", "uniform", "cosine", "difference"], rows))

    curves = {
        arm: [statistics.mean(values) for values in zip(*(loss[arm, seed] for seed in SEEDS), strict=True)]
        for arm in ("uniform", "dwa", "fixed-exits", "telescopic", "all")
    }
    lines("held-out loss, in nats", curves).savefig(args.plot, dpi=130)


if __name__ == "__main__":
    main()
