"""One plot for each measure, with a sentence on how to read it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Plot = tuple[str, str, "Figure"]  # title, how to read it, matplotlib figure


def new_axes(y_label: str, x_label: str = "depth") -> "Axes":
    axes = require("matplotlib.figure", extra="plots").Figure(figsize=(5.2, 3.3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def lines(y_label: str, curves: dict[str, Any], level: tuple[str, float] | None = None) -> "Figure":
    """A figure of the curves that are not `None`, over depths from 1, and a dashed level to judge them by."""
    axes = new_axes(y_label)
    for label, values in curves.items():
        if values is not None:
            axes.plot(range(1, len(values) + 1), values, marker="o", markersize=3, label=label)
    if level is not None:
        axes.axhline(level[1], color="grey", linestyle="--", linewidth=1, label=level[0])
    axes.legend(frameon=False, fontsize="small")
    return axes.figure


def _profile(profile: dict[str, Any], label: str, others: dict[str, Any]) -> "Figure":
    figure = lines("nats", {label: profile["information"], "shuffled targets": profile["shuffled"]} | others)
    depths = range(1, len(profile["low"]) + 1)
    figure.axes[0].fill_between(depths, profile["low"], profile["high"], alpha=0.2, linewidth=0)
    return figure


def _heat_map(rows: list[list[float]], first: int, labels: tuple[str, str, str], **options: Any) -> "Figure":
    axes = new_axes(labels[1], labels[0])
    extent = (first - 0.5, first + len(rows[0]) - 0.5, first + len(rows) - 0.5, first - 0.5)
    axes.grid(False)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.figure.colorbar(axes.imshow(rows, aspect="auto", extent=extent, **options), label=labels[2])
    return axes.figure


def describe_ridge(profile: dict[str, Any]) -> str:
    if profile["ridge"] is None:
        return "There is no ridge: the profile's peak does not rise above the shuffled baseline."
    ridge = profile["ridge"]
    (first, last) = profile["ridge_interval"]
    peak = profile["information"][ridge - 1]
    bias = profile["shuffled"][ridge - 1]
    remark = ", the last, so nothing falls after it" if ridge == len(profile["information"]) else ""
    return (
        f"The ridge is at depth {ridge}{remark} (90% interval: {first} to {last}). "
        f"Of its {peak:.2f} nats, shuffled targets give {bias:.2f}."
    )


def plots(results: dict[str, Any]) -> Iterator[Plot]:
    shifted = results["ood"] or {}

    def both(key: str) -> dict[str, Any]:
        return {"data": results[key], "shifted data": shifted.get(key)}

    yield (
        "Exit loss",
        "The real loss if the model stops at each depth. Above the dashed line, a guess does better.",
        lines("nats", both("exit_loss"), ("uniform guess", results["guess_loss"])),
    )
    probes = {"linear probe": results["probe_accuracy"], "linear probe, shifted": shifted.get("probe_accuracy")}
    yield (
        "Accuracy, and a linear probe",
        "Where the held-out probe beats the exit, the state holds an answer that the model's own head cannot read.",
        lines("share correct", both("exit_accuracy") | probes, ("commonest token", results["majority_accuracy"])),
    )
    yield (
        "Predictive information",
        f"{describe_ridge(results['profile'])} Read only the gap above the shuffled curve; the band is a 90% interval. "
        "This is kernel alignment, and can be low where accuracy is high.",
        _profile(results["profile"], "data", {"shifted data": shifted.get("information")}),
    )
    readouts = results["readouts"]
    yield (
        "The final norm's effect on it",
        "The paper reads only the last depth after the final norm, so its curve jumps from one of these to the other.",
        lines("nats", {"before the norm": readouts["raw"], "after the norm": readouts["normed"]}),
    )
    yield (
        "Incremental gain",
        "The information in each layer's own update. A layer above the shuffled curve writes about the next token.",
        _profile(results["incremental_gain"], "data", {}),
    )
    if results["decoding"]:
        yield (
            "Information while decoding",
            "Each row is the profile at one step of greedy decoding. Look for whether the bright depths stay in place.",
            _heat_map([step["information"] for step in results["decoding"]], 1, ("depth", "decoding step", "nats")),
        )
    slack = lines("nats added", {"without this MLP": results["mlp_slack"]})
    slack.axes[0].set_yscale("symlog", linthresh=0.1)
    yield "Slack", "The rise in loss when one layer's MLP is removed. The smaller it is, the cheaper the cut.", slack
    fits = {name: fit for name, fit in both("residual_scales").items() if fit}
    moves = (f"from {fit['loss_before']:.3f} to {fit['loss_after']:.3f} on the {name}" for name, fit in fits.items())
    yield (
        "Residual scales",
        "A scale under 1 means that the data prefers less of that layer. On held-out examples the fit moved the loss "
        f"{', and '.join(moves)}. Where it did not fall, the scales are noise.",
        lines("scale", {name: fit["scales"] for name, fit in fits.items()}, ("start", 1)),
    )
    yield (
        "Novelty",
        "The cosine between a layer's input and what it adds. Near 0 the update is new; near 1 it repeats the input.",
        lines("cosine", {"whole block": results["novelty"]["block"], "MLP": results["novelty"]["mlp"]}),
    )
    if any(results["signal_attention"] or ()):
        yield (
            "Attention to the signal",
            "The share of the last prompt token's attention that falls on marked tokens, as a mean over heads.",
            lines("share", both("signal_attention")),
        )
    if (weights := results["dwa_weights"]) is not None:
        limit = max(abs(weight) for row in weights for weight in row)
        yield (
            "DWA weights",
            "Each row is the mix of earlier outputs that one depth passes on. Untrained, only the diagonal is filled.",
            _heat_map(weights, 0, ("source depth", "depth", "weight"), cmap="RdBu_r", vmin=-limit, vmax=limit),
        )
