"""mlx-lm's own model for this family, with each MLP at its own width."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from mlx import nn
from mlx_lm.utils import MODEL_REMAPPING

_CONFIG = json.loads(Path(__file__).with_name("config.json").read_text(encoding="utf-8"))
_stock: Any = import_module(f"mlx_lm.models.{MODEL_REMAPPING.get(_CONFIG['model_type'], _CONFIG['model_type'])}")
ModelArgs = _stock.ModelArgs


class Model(_stock.Model):
    def __init__(self, args: Any) -> None:
        super().__init__(args)  # MLX is lazy, so the weights that are replaced here are never made
        widest = _CONFIG["intermediate_size"]
        output = _CONFIG["mlp_output"]
        for layer, width in zip(self.layers, _CONFIG["mlp_widths"], strict=True):
            for name, old in list(layer.mlp.items()):
                if isinstance(old, nn.Linear):
                    rows, columns = old.weight.shape
                    shape = (width, rows) if name == output else (columns, rows // widest * width)
                    layer.mlp[name] = nn.Linear(*shape, bias="bias" in old)
