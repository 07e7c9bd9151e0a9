"""Running a model a layer at a time, so that only the layer at work takes memory of its own."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._pytree import tree_map_only

from ..aliases import Model
from ..devices import Compute
from ..errors import TaperedError
from ..families.detecting.layout import first
from ..inference.streaming import resident, streamed
from ..modeling.modeling_tapered import DepthPass
from ..progress import progress

BATCH_TOKENS = 1024
Part = TypeVar("Part", bound=nn.Module)


def working_copy(module: Part, compute: Compute) -> Part:
    return copy.deepcopy(module).to(compute.device, torch.float32).requires_grad_(False)


class _Recorder(DepthPass):
    """Runs no layer, and notes what each would be given: masks and positions are the family's own business."""

    def __init__(self, layers: int) -> None:
        super().__init__(layers)
        self.calls: list[tuple[torch.Tensor, tuple[Any, ...], dict[str, Any]]] = []

    def run(self, depth: int, layer: Callable[..., Any], state: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((state, args, kwargs))
        return state


class LayerStream:
    """The states of a set of equal windows, moved through the model one layer at a time. They wait on the CPU."""

    def __init__(self, model: Model, windows: torch.Tensor, compute: Compute) -> None:
        self.compute, self.depth = compute, 0
        body = model.base_model
        layers = len(body.decoder_layers)

        def record(ids: torch.Tensor) -> list[Any]:
            recorder = _Recorder(layers)
            body(ids.to(compute.device), depth_pass=recorder, use_cache=False)
            # A buffer that is passed whole would leave the device with its module.
            return tree_map_only(torch.Tensor, torch.Tensor.detach, recorder.calls)

        with streamed(model, compute.device), resident(body.get_input_embeddings(), compute.device):
            batches = windows.split(max(1, BATCH_TOKENS // windows.shape[1]))
            # With no padding, they depend only on the batch's shape.
            self.arguments = {len(ids): [call[1:] for call in record(ids)] for ids in (batches[0], batches[-1])}
            self.states: list[torch.Tensor] = [
                record(batch)[0][0].cpu()
                for batch in progress("Embedding", batches, unit="batch", delay=2, leave=False)
            ]
        # DWA at the identity changes nothing, and its history would make memory grow with depth.
        dwa = working_copy(body.dwa, compute).cpu() if body.dwa is not None and body.dwa.offsets.any() else None
        self.passes = [DepthPass(layers, dwa) for _ in self.states]
        for depth_pass, state in zip(self.passes, self.states, strict=True):
            depth_pass.advance(0, state)

    def call(self, layer: nn.Module, state: torch.Tensor) -> torch.Tensor:
        """The next layer's output for one batch, on the device. The stream does not move."""
        args, kwargs = self.arguments[len(state)][self.depth]
        with self.compute.autocast():
            return first(layer(state.to(self.compute.device), *args, **kwargs)).float()

    def own_weight(self) -> float:
        """The weight of the next layer's output in the next state, which is 1 unless DWA says otherwise."""
        dwa, depth = self.passes[0].dwa, self.depth + 1
        return 1.0 if dwa is None else dwa.matrix()[depth, depth].item()

    def normed(self, final_norm: nn.Module) -> torch.Tensor:
        """The states through the final norm, as `(tokens, hidden)`."""
        device, dtype = self.compute.device, self.compute.dtype
        return torch.cat([final_norm(state.to(device)).to("cpu", dtype) for state in self.states]).flatten(0, 1)

    def advance(self, layer: nn.Module) -> None:
        states = progress("Running a layer", self.states, unit="batch", delay=5, leave=False)
        for depth_pass, state in zip(self.passes, states, strict=True):
            output = self.call(layer, state)
            if not output.isfinite().all():
                raise TaperedError(f"Layer {self.depth} gives NaN or infinity. Check the source's weights.")
            state.copy_(depth_pass.advance(self.depth + 1, output.cpu()))
        self.depth += 1

    def fork(self) -> "LayerStream":
        twin = copy.copy(self)
        twin.states, twin.passes = copy.deepcopy((self.states, self.passes))
        return twin


class WeightStore:
    """Finished tensors. Given a folder, it moves them to files and keeps only memory maps."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.tensors: dict[str, torch.Tensor] = {}

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        if self.folder is not None:
            path = self.folder / f"{next(iter(tensors))}.safetensors"
            save_file(tensors, path)
            tensors = load_file(path)
        self.tensors |= tensors
