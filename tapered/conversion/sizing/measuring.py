"""The measured schedule: take neurons from the layers that miss them least."""

import copy
import heapq

import torch

from ...aliases import Config, Model
from ...configuration.counting import Scheduled
from ...configuration.schedules import WIDTH_MULTIPLE
from ...devices import Compute
from ...progress import progress
from ..calibration import Text
from ..cutting.resizing import final_norm_of, run_through
from ..cutting.shrinking import error_metric, observed_parts, rank, remove
from ..head import Head
from ..streaming import LayerStream, working_copy

_PROBE_TOKENS = 2048
_PROBE_SHARE = 0.3  # of a layer's neurons
_TOKENS_PER_NEURON = 8


@torch.no_grad()
def with_measured_widths(source: Model, target: Config, text: Text, compute: Compute) -> Config:
    """A copy of `target`, with the same total width. `source` has as many layers."""
    measured, options = copy.deepcopy(target), text.options
    measured.intermediate_size = source.config.widths  # at a budget of 1, moving a trained neuron can only lose
    if options.budget != 1 or options.rounds_every_width:
        curves = cost_curves(source, text.calibration(), compute)
        scheduled = Scheduled(source.config)
        widths = allocate(
            scheduled.of(curves), sum(scheduled.of(target.widths)), text.multiple, options.rounds_every_width
        )
        measured.intermediate_size = scheduled.filled(widths)
    return measured


def cost_curves(model: Model, windows: torch.Tensor, compute: Compute) -> list[torch.Tensor]:
    """For each layer, the nats that each neuron's removal adds, in the order of removal.

    The shape comes from the layer's own output error. The scale comes from making one real cut there, and following
    it through the remaining layers to the divergence of the predictions.
    """
    layers, spec = model.base_model.decoder_layers, model.config.family.mlp
    final_norm, head = final_norm_of(model, compute), Head(model, compute)
    probe = LayerStream(model, _some(windows, _PROBE_TOKENS, offset=1), compute)
    source = probe.fork()
    run_through(model, source, len(layers), "Running the source")
    predictions = source.normed(final_norm)
    metric = error_metric(head, final_norm, predictions)

    stream = LayerStream(model, _some(windows, _TOKENS_PER_NEURON * max(model.config.widths)), compute)
    curves = []
    trials: list[LayerStream] = []
    for stored, width in zip(progress("Measuring each layer", layers, unit="layer"), model.config.widths, strict=True):
        layer, cut_layer = working_copy(stored, compute), working_copy(stored, compute)
        costs, probed = torch.zeros(width, dtype=torch.float64), int(_PROBE_SHARE * width)
        for neurons, seen in observed_parts(stream, cut_layer, spec, metric):  # experts lose a neuron each at once
            order, own_costs = rank(neurons, seen, width)
            remove(neurons, seen, order[:probed])
            costs += own_costs.cpu()
        curves.append(costs / costs[:probed].sum().clamp(min=1e-30))
        trial = probe.fork()
        trial.advance(cut_layer)
        for other in (stream, probe, *trials):
            other.advance(layer)
        trials.append(trial)
    scored = progress("Scoring the trial cuts", trials, unit="cut", delay=2)
    divergences = [head.divergence(trial.normed(final_norm), predictions) for trial in scored]
    return [curve * max(divergence, 1e-12) for curve, divergence in zip(curves, divergences, strict=True)]


def _some(windows: torch.Tensor, tokens: int, offset: int = 0) -> torch.Tensor:
    """Windows from all over the text, with about this many tokens or more."""
    stride = max(1, windows.numel() // tokens)
    return windows[min(offset, stride - 1) :: stride]


def allocate(
    curves: list[torch.Tensor], total: int, multiple: int = WIDTH_MULTIPLE, round_all: bool = False
) -> list[int]:
    """Widths that sum to `total`, reached by removing the cheapest block of neurons again and again.

    With `round_all` every width is a multiple, and the sum may fall short of `total`.
    """
    if round_all:
        curves, total = [curve[len(curve) % multiple :] for curve in curves], total - total % multiple
    widths = [len(curve) for curve in curves]
    if total >= sum(widths):
        return _share_surplus(curves, total, multiple)

    def next_block(index: int) -> tuple[float, int, int]:
        size = widths[index] % multiple or multiple
        start = len(curves[index]) - widths[index]
        return curves[index][start : start + size].mean().item(), index, size

    queue = [next_block(index) for index, width in enumerate(widths) if width > multiple]
    heapq.heapify(queue)
    while queue and (excess := sum(widths) - total) > 0:
        _, index, size = heapq.heappop(queue)
        widths[index] -= min(size, excess)
        if widths[index] > multiple:
            heapq.heappush(queue, next_block(index))
    return widths


def _share_surplus(curves: list[torch.Tensor], total: int, multiple: int) -> list[int]:
    """No curve reaches past a layer's width, so new neurons go in proportion to what its weakest half is worth."""
    need = [curve[: len(curve) // 2 + 1].mean().item() + 1e-30 for curve in curves]
    added = [0] * len(curves)
    while (surplus := total - sum(map(len, curves)) - sum(added)) > 0:
        index = min(range(len(curves)), key=lambda i: (added[i] + multiple / 2) / need[i])
        added[index] += min(multiple, surplus)
    return [len(curve) + extra for curve, extra in zip(curves, added, strict=True)]
