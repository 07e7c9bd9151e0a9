"""Fits the exit lens: least squares to the last state, then a short fit to the full model's predictions."""

import torch
from torch import nn

from ...aliases import Model
from ...devices import Compute
from ...errors import TaperedError
from ...progress import progress
from ...surgery.rebuilding import rebuild
from ..corpora.corpus import Corpus
from ..cutting.resizing import final_norm_of, run_through
from ..head import Head, matrix_power
from ..streaming import LayerStream, working_copy
from ..tuning import token_batches, tune

_RATE = 0.07  # over the hidden size, in whitened coordinates
_CURVATURE_FLOOR = 2.0  # flat directions belong to rare tokens, and a long step makes those common
_BATCH_TOKENS = 256
_REPORTED_SHARES = (0.25, 0.5, 0.75, 0.9)  # of the full depth


@torch.no_grad()
def with_lens(model: Model, corpus: Corpus, compute: Compute, seed: int) -> tuple[Model, dict[int, float]]:
    """The model with its lens fitted, and the held-out loss of some exits."""
    windows, scored = corpus.windows()
    torch.manual_seed(seed)
    offsets = fit_lens(model, windows, compute, scored)
    if not offsets.isfinite().all():
        raise TaperedError(f"The lens does not fit in {model.dtype}. Save the source in bfloat16 or float32.")
    model = rebuild(model, model.config, {f"{model.base_model_prefix}.lens.offsets": offsets})
    layers = model.config.num_hidden_layers
    depths = sorted({max(1, round(layers * share)) for share in _REPORTED_SHARES})
    losses = corpus.score(model, depths).losses
    return model, {depth: losses[depth] for depth in depths}


def fit_lens(model: Model, windows: torch.Tensor, compute: Compute, scored: torch.Tensor | None = None) -> torch.Tensor:
    """`ExitLens.offsets` for this model, in its dtype. A mask `scored` picks the positions to fit on."""
    fitted = slice(None) if scored is None else scored.flatten()
    layers = model.base_model.decoder_layers
    final_norm = final_norm_of(model, compute)
    head = Head(model, compute)
    stream = LayerStream(model, windows, compute)
    run_through(model, stream, len(layers), "Running the full model")
    target = LensTarget(head, stream.normed(final_norm)[fitted].to(compute.device))

    size = model.config.hidden_size
    offsets = torch.empty(len(layers) - 1, size, size, dtype=model.dtype)
    stream = LayerStream(model, windows, compute)
    for index in progress("Fitting exits", range(len(offsets)), unit="exit"):
        stream.advance(working_copy(layers[index], compute))
        states = torch.cat([final_norm(state.to(compute.device)) for state in stream.states]).flatten(0, 1)
        offsets[index] = target.fit(states[fitted]).cpu() - torch.eye(size)
    return offsets


class LensTarget:
    """The full model's normed states `(tokens, hidden)`, and what every exit's fit needs of them."""

    def __init__(self, head: Head, final: torch.Tensor) -> None:
        self.head = head
        self.final = final
        self.means = head.mean_embedding(final)
        self.usage = head.usage(final)
        self.unwhiten_output = matrix_power(head.curvature(final), -0.5, _CURVATURE_FLOOR)

    def fit(self, states: torch.Tensor) -> torch.Tensor:
        """The map `(hidden, hidden)` for the exit whose normed states these are."""
        # Whitened on both sides, the loss curves about equally in all directions, and few steps are needed.
        scale = states.square().mean(0).sqrt().clamp(min=1e-12)
        white = states / scale
        ridge = 1e-4 + 0.01 * white.shape[1] / len(white)
        whiten = matrix_power(white.T @ white / len(white), -0.5, ridge)
        white = white @ whiten
        least_squares = white.T @ self.final.float() / len(white)
        correction = nn.Parameter(torch.zeros_like(least_squares), requires_grad=False)

        def mapped(rows: torch.Tensor | slice) -> torch.Tensor:
            return white[rows] @ least_squares + white[rows] @ correction @ self.unwhiten_output

        def surrogate(rows: torch.Tensor) -> torch.Tensor:
            state = mapped(rows)
            means = self.head.sampled_mean_embedding(state.detach(), self.usage)
            return (state * (means - self.means[rows])).sum() / len(rows)

        batches, held_back = token_batches(len(white), _BATCH_TOKENS)
        rates = {correction: _RATE / len(correction)}
        tune(rates, batches, surrogate, lambda: self.head.divergence(mapped(held_back), self.final[held_back]))
        return (whiten @ (least_squares + correction @ self.unwhiten_output)).T / scale
