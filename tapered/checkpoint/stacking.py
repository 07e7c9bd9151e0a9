"""Most files hold each expert apart, and transformers would stack them all in memory. This goes by layer."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..errors import TaperedError
from ..progress import progress

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(w1|w2|w3|gate_proj|up_proj|down_proj)\.weight")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def stacked_weights(files: list[Path], folder: Path) -> dict[str, torch.Tensor] | None:
    """Every tensor, memory-mapped, with the stacks in `folder`. `None` if there is nothing to stack."""
    weights = {name: tensor for file in files for name, tensor in load_file(file).items()}
    layers: dict[str, dict[tuple[int, str], torch.Tensor]] = defaultdict(dict)
    for found in filter(None, map(_EXPERT.fullmatch, list(weights))):
        layers[found[1]][int(found[2]), _ROLES.get(found[3], found[3])] = weights.pop(found[0])
    for index, (prefix, parts) in enumerate(progress("Stacking experts", layers.items(), unit="layer", delay=2)):
        experts = range(1 + max(expert for expert, _ in parts))
        if len(parts) != 3 * len(experts):
            raise TaperedError(f"Some weights of {prefix} are missing. Download or save the checkpoint again.")
        stacks = {
            f"{prefix}.gate_up_proj": torch.stack(
                [torch.cat([parts[e, "gate_proj"], parts[e, "up_proj"]]) for e in experts]
            ),
            f"{prefix}.down_proj": torch.stack([parts[expert, "down_proj"] for expert in experts]),
        }
        save_file(stacks, folder / f"{index}.safetensors")
        weights |= load_file(folder / f"{index}.safetensors")
    return weights if layers else None
