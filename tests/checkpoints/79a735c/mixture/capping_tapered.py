"""The soft cap that some families put on their logits."""

from torch import Tensor
from transformers import PreTrainedConfig


def soft_cap(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else (logits / cap).tanh() * cap
