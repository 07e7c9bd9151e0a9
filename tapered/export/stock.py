"""A stock transformers checkpoint: every MLP is padded with zeros to the widest."""

from pathlib import Path

import torch
import transformers

from ..aliases import Model
from ..checkpoint.loading import load_weights
from ..checkpoint.saving import save_weights
from ..configuration.counting import count_parameters
from ..conversion.cutting.resizing import grow_layers
from ..conversion.streaming import WeightStore


def write_stock(model: Model, folder: Path, work: Path) -> tuple[transformers.PreTrainedConfig, str]:
    """The weights and config alone. Returns the stock config, and what the padding costs."""
    stock, cost = padded(model, work)
    save_weights(stock, folder)
    return stock.config, cost


@torch.no_grad()
def padded(model: Model, work: Path) -> tuple[transformers.PreTrainedModel, str]:
    """The stock model, and what the padding costs."""
    config, store = model.config, WeightStore(work)
    widest = max(config.widths)
    grow_layers(model, [widest] * config.num_hidden_layers, store, trainable=False)
    stock_config = config.to_stock()
    stock_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(stock_config)]
    stock = load_weights(stock_class, stock_config, model.state_dict() | store.tensors, like=model)

    before, after = count_parameters(model), count_parameters(stock)
    if after == before:
        return stock, f"The MLPs have one width, so there is no padding: {after:,} parameters."
    return stock, (
        f"Every MLP is padded with zeros to {widest}: {before:,} -> {after:,} parameters ({after / before - 1:+.1%}). "
        "A runtime stores and multiplies the zeros like any other weights."
    )
