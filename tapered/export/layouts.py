"""What the formats need to know of a model's layers, and the ways to join or split their matrices."""

from collections.abc import Sequence

import torch

from ..aliases import Config, Model
from ..errors import TaperedError

Tensors = dict[str, torch.Tensor]


def refuse_lacking(runtime: str, lacking: dict[str, object], fix: str) -> None:
    """`lacking` leads from a feature that the runtime does not have to whether the model uses it."""
    for feature, is_used in lacking.items():
        if is_used:
            raise TaperedError(f"This model needs what {runtime} lacks: {feature}. {fix}")


def sliding_layers(config: Config) -> list[bool]:
    """Whether each layer has a window that a sequence can outgrow."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    return [kind == "sliding_attention" and window < config.max_position_embeddings for kind in kinds]


def sliding_period(config: Config) -> int | None:
    """The n for which every nth layer has full attention and the others a window, if there is one."""
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    period = [*slides, False].index(False) + 1
    return period if slides == [(index + 1) % period > 0 for index in range(len(slides))] else None


def rope_type(config: Config) -> str:
    """Of the layers with full attention, where the others have their own."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope).get("rope_type", "default")


def stored_tensors(model: Model) -> Tensors:
    """By name, with a tied head left out."""
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def joined(tensors: Tensors, parts: Sequence[str], whole: str) -> Tensors:
    """With each layer's matrices called `parts` stacked into one called `whole`."""
    result = dict(tensors)
    for name in tensors:
        if f".{parts[0]}." in name:
            result[name.replace(parts[0], whole)] = torch.cat([result.pop(name.replace(parts[0], p)) for p in parts])
    return result


def split(tensors: Tensors, whole: str, parts: Sequence[str], shares: Sequence[int]) -> Tensors:
    result = dict(tensors)
    for name in tensors:
        if f".{whole}." in name:
            pieces = result.pop(name).split([len(tensors[name]) * share // sum(shares) for share in shares])
            result |= {name.replace(whole, part): piece.clone() for part, piece in zip(parts, pieces, strict=True)}
    return result
