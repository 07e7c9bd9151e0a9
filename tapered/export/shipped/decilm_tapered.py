"""The config from which vLLM builds its own DeciLM class. vLLM reads each layer's settings as attributes."""

from typing import Any

from transformers import LlamaConfig


class Settings(dict):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return Settings(self[name]) if isinstance(self[name], dict) else self[name]


class DeciLMConfig(LlamaConfig):
    model_type = "nemotron-nas"

    def __init__(self, **fields: Any) -> None:
        blocks = fields.pop("block_configs", ())
        super().__init__(**fields)
        self.block_configs = [Settings(block) for block in blocks]
