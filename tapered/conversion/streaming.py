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
from ..families.detecting.watching import Call, state_of
from ..inference.streaming import resident, streamed
from ..modeling.modeling_tapered import DepthPass
from ..progress import progress

BATCH_TOKENS = 1024
Part = TypeVar("Part", bound=nn.Module)


def working_copy(module: Part, compute: Compute) -> Part:
    """A float32 copy on the device. It is moved first and cast there, so that fewer bytes travel."""
    # deepcopy takes these as copied already, which spares a second copy on the host.
    moved = {
        id(weight): nn.Parameter(weight.detach().to(compute.device, copy=True), requires_grad=False)
        for weight in module.parameters()
    }
    return copy.deepcopy(module, moved).to(compute.device).float()


def require_finite(output: torch.Tensor, index: int) -> torch.Tensor:
    if not output.isfinite().all():
        raise TaperedError(f"Layer {index} gives NaN or infinity. Check the source's weights.")
    return output


class _Recorder(DepthPass):
    """Runs no layer, and notes what each would be given: masks and positions are the family's own business."""

    def __init__(self, layers: int) -> None:
        super().__init__(layers)
        self.calls: list[Call] = []

    def run(self, depth: int, layer: Callable[..., Any], state: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.calls.append(Call((state, *args), kwargs, state))
        return state


class LayerStream:
    """The states of a set of equal windows, moved through the model one layer at a time. They wait on the CPU."""

    def __init__(self, model: Model, windows: torch.Tensor, compute: Compute) -> None:
        self.compute = compute
        self.depth = 0
        body = model.base_model
        layers = len(body.decoder_layers)

        def record(ids: torch.Tensor) -> list[Any]:
            recorder = _Recorder(layers)
            body(ids.to(compute.device), depth_pass=recorder, use_cache=False)
            # A buffer that is passed whole would leave the device with its module.
            return tree_map_only(torch.Tensor, torch.Tensor.detach, recorder.calls)

        with streamed(model, compute.device), resident(body.get_input_embeddings(), compute.device):
            batches = windows.split(max(1, BATCH_TOKENS // windows.shape[1]))
            self.arguments: dict[int, list[tuple[Any, Any]]] = {}
            self.states: list[torch.Tensor] = []
            for batch in progress("Embedding", batches, unit="batch", delay=2, leave=False):
                calls = record(batch)
                self.states.append(calls[0].state.cpu())
                if len(batch) not in self.arguments:  # with no padding, they depend only on the batch's shape
                    self.arguments[len(batch)] = [(call.args[1:], call.kwargs) for call in calls]
        # DWA at the identity changes nothing, and its history would make memory grow with depth.
        dwa = working_copy(body.dwa, compute).cpu() if body.dwa is not None and body.dwa.offsets.any() else None
        self.passes = [DepthPass(layers, dwa) for _ in self.states]
        for depth_pass, state in zip(self.passes, self.states, strict=True):
            depth_pass.advance(0, state)

    def call(self, layer: nn.Module, state: torch.Tensor, index: int | None = None) -> torch.Tensor:
        """The output for one batch, on the device, of the next layer or that at `index`. The stream does not move."""
        args, kwargs = self.arguments[len(state)][self.depth if index is None else index]
        with self.compute.autocast():
            return state_of(layer(state.to(self.compute.device), *args, **kwargs)).float()

    def direct_weight(self) -> float:
        """The weight of the next layer's output in the next state, which is 1 unless DWA says otherwise."""
        dwa = self.passes[0].dwa
        depth = self.depth + 1
        return 1.0 if dwa is None else dwa.matrix()[depth, depth].item()

    def normed(self, final_norm: nn.Module) -> torch.Tensor:
        """The states through the final norm, as `(tokens, hidden)`."""
        device = self.compute.device
        dtype = self.compute.dtype
        return torch.cat([final_norm(state.to(device)).to("cpu", dtype) for state in self.states]).flatten(0, 1)

    def advance(self, layer: nn.Module) -> None:
        """Move the stream through `layer`, which stands for the next one."""
        states = progress("Running a layer", self.states, unit="batch", delay=5, leave=False)
        for depth_pass, state in zip(self.passes, states, strict=True):
            output = require_finite(self.call(layer, state), self.depth)
            state.copy_(depth_pass.advance(self.depth + 1, output.cpu()))
        self.depth += 1

    def skip(self) -> None:
        """Move past the next layer as if it added nothing."""
        for depth_pass, state in zip(self.passes, self.states, strict=True):
            state.copy_(depth_pass.advance(self.depth + 1, state.clone()))
        self.depth += 1

    def copy_of_batch(self, batch: int) -> tuple[torch.Tensor, DepthPass]:
        """Its state and its pass, for the caller to move on."""
        return copy.deepcopy((self.states[batch], self.passes[batch]))

    def fork(self) -> "LayerStream":
        """A stream that is where this one is, and moves on apart from it."""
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


def store_block(model: Model, index: int, layer: nn.Module, name: str, store: WeightStore) -> None:
    """Round one block of a working layer to the model's dtype, so that later fits see what is saved, and store it."""
    prefix = f"{model.base_model_prefix}.{model.config.family.layers}.{index}.{name}."
    weights = getattr(layer, name).state_dict(prefix=prefix)
    stored = getattr(model.base_model.decoder_layers[index], name).state_dict(prefix=prefix)
    rounded = {}
    for key, weight in weights.items():
        rounded[key] = weight.to(stored[key].dtype)  # a router's bias may be float32 in any model
        if not rounded[key].isfinite().all():
            raise TaperedError(f"{key} is not finite in {model.dtype}. Check the source, or save it in bfloat16.")
        weight.copy_(rounded[key])
    store.add(rounded)
