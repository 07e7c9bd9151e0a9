"""A stock transformers checkpoint: every MLP is padded with zeros to the widest."""

from pathlib import Path

import torch
import transformers

from ..aliases import Model
from ..checkpoint.loading import load_weights
from ..checkpoint.output import SHARD_SIZE
from ..configuration.counting import count_parameters
from ..conversion.cutting.resizing import grow_layers
from ..conversion.streaming import WeightStore


@torch.no_grad()
def write_stock(model: Model, folder: Path, work: Path) -> tuple[transformers.PreTrainedConfig, str]:
    """Returns the stock config, and what the padding costs."""
    config, store = model.config, WeightStore(work)
    widest = max(config.widths)
    grow_layers(model, [widest] * config.num_hidden_layers, store, trainable=False)
    stock_config = config.to_stock()
    stock_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(stock_config)]
    stock = load_weights(stock_class, stock_config, model.state_dict() | store.tensors, like=model)
    stock.save_pretrained(folder, max_shard_size=SHARD_SIZE)

    before, after = count_parameters(model), count_parameters(stock)
    if after == before:
        return stock.config, f"The MLPs have one width, so there is no padding: {after:,} parameters."
    return stock.config, (
        f"Every MLP is padded with zeros to {widest}: {before:,} -> {after:,} parameters ({after / before - 1:+.1%}). "
        "A runtime stores and multiplies the zeros like any other weights."
    )
