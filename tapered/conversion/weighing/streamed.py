"""Weighing a layer at a time, for running text and models of any size. It takes neurons and layers.

A harm is measured by making one real cut, and following it through the remaining layers to the divergence of the
predictions from the source's.
"""

import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from ...aliases import Model
from ...configuration.model_shape import Kind, ModelShape
from ...devices import Compute
from ...progress import progress
from ...surgery.blocks import mlp_block
from ...surgery.rebuilding import reshaped
from ..corpora.corpus import Corpus
from ..cutting.resizing import final_norm_of, shrink_layers
from ..cutting.shrinking import error_metric, observe_parts, rank, remove
from ..cutting.stakes import streamed_stakes
from ..head import Head
from ..streaming import LayerStream, WeightStore, working_copy
from .weighing import Harms, Weighing

_PROBE_TOKENS = 2048
_LAYER_PROBE_TOKENS = 512  # skipping a layer has a large effect, which few tokens show
_PROBE_SHARE = 0.3  # of a layer's neurons
_TOKENS_PER_NEURON = 8


class StreamedWeighing(Weighing):
    """With a `work` folder, the weights that a cut changes wait on disk."""

    def __init__(self, model: Model, corpus: Corpus, compute: Compute, work: Path | None, seed: int) -> None:
        self.model = model
        self.corpus = corpus
        self.compute = compute
        self.work = work
        self.seed = seed

    def _windows(self) -> torch.Tensor:
        """Each step starts from the seed, whether or not the text had to be written first."""
        windows, _ = self.corpus.windows()
        torch.manual_seed(self.seed)
        return windows

    @torch.no_grad()
    def layer_harms(self) -> list[float]:
        windows = self._windows()
        short = windows[:, : _LAYER_PROBE_TOKENS // 4]  # from more places in the text
        trials = _Trials(self.model, _some(short, _LAYER_PROBE_TOKENS), self.compute)
        for stored in progress("Skipping each layer", self.model.base_model.decoder_layers, unit="layer"):
            trials.step(working_copy(stored, self.compute), changed=None)
        return trials.divergences()

    @torch.no_grad()
    def block_harms(self, kinds: Collection[Kind]) -> Harms:
        return [{Kind.MLP: curve} for curve in cost_curves(self.model, self._windows(), self.compute)]

    @torch.no_grad()
    def cut(self, shape: ModelShape) -> Model:
        model = self.model
        if len(shape) < model.config.num_hidden_layers:
            model = reshaped(model, ModelShape.of(model.config).keeping(shape.sources))
        narrowed = [old for old, new in zip(model.config.widths, shape.widths, strict=True) if new < old]
        if not narrowed:
            return model
        windows = self._windows()
        if windows.numel() < 2 * max(narrowed):
            warnings.warn(
                f"{windows.numel():,} calibration tokens are few for {max(narrowed):,} neurons. "
                "More text, or a larger --samples, would give a better model.",
                stacklevel=1,
            )
        store = WeightStore(self.work)
        shrink_layers(model, shape.widths, windows, self.compute, store)
        return reshaped(model, ModelShape.of(model.config).with_counts(Kind.MLP, shape.widths), store.tensors)


class _Trials:
    """One stream of the same windows for each layer, in which that layer alone is changed."""

    def __init__(self, model: Model, windows: torch.Tensor, compute: Compute) -> None:
        self.final_norm = final_norm_of(model, compute)
        self.head = Head(model, compute)
        self.unchanged = LayerStream(model, windows, compute)
        self.streams: list[LayerStream] = []

    def step(self, layer: nn.Module, changed: nn.Module | None) -> None:
        """Move all through the next layer, and start a trial with `changed` in its place, or with nothing."""
        trial = self.unchanged.fork()
        if changed is None:
            trial.skip()
        else:
            trial.advance(changed)
        for stream in (self.unchanged, *self.streams):
            stream.advance(layer)
        self.streams.append(trial)

    def divergences(self) -> list[float]:
        """Of each trial's predictions from the model's own, once all layers have run."""
        predictions = self.unchanged.normed(self.final_norm)
        streams = progress("Scoring the trial cuts", self.streams, unit="cut", delay=2)
        return [self.head.divergence(stream.normed(self.final_norm), predictions) for stream in streams]


def cost_curves(model: Model, windows: torch.Tensor, compute: Compute) -> list[torch.Tensor]:
    """For each layer, the nats that each neuron's removal adds, in the order of removal.

    A curve's shape comes from the layer's own output error, and its scale from a trial.
    """
    layers = model.base_model.decoder_layers
    spec = model.config.family.mlp
    trials = _Trials(model, _some(windows, _PROBE_TOKENS, offset=1), compute)
    stream = LayerStream(model, _some(windows, _TOKENS_PER_NEURON * max(model.config.widths)), compute)
    stakes, predictions = streamed_stakes(model, stream, range(len(layers)), trials.final_norm, trials.head)
    metric = error_metric(trials.head, trials.final_norm, predictions)
    del predictions

    shapes = []
    for index, stored in enumerate(progress("Measuring each layer", layers, unit="layer")):
        width = model.config.widths[index]
        layer = working_copy(stored, compute)
        cut_layer = working_copy(stored, compute)
        block = mlp_block(cut_layer, spec)
        errors = torch.zeros(width, dtype=torch.float64)
        probed = int(_PROBE_SHARE * width)
        for neurons, seen in zip(block.parts, observe_parts(stream, block, metric), strict=True):
            order, part_errors = rank(neurons, seen, width, stakes.get(index))
            remove(neurons, seen, order[:probed])
            errors += part_errors.cpu()  # experts lose a neuron each at once
        block.write_back()
        shapes.append(errors / errors[:probed].sum().clamp(min=1e-30))
        trials.step(layer, cut_layer)
        stream.advance(layer)
    return [shape * max(divergence, 1e-12) for shape, divergence in zip(shapes, trials.divergences(), strict=True)]


def _some(windows: torch.Tensor, tokens: int, offset: int = 0) -> torch.Tensor:
    """Windows from all over the text, with about this many tokens or more."""
    stride = max(1, windows.numel() // tokens)
    return windows[min(offset, stride - 1) :: stride]
