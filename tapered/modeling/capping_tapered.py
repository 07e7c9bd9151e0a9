"""The soft cap that some families put on their logits."""

from torch import Tensor
from transformers import PreTrainedConfig


def soft_cap(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Squeeze the logits smoothly to within the config's cap, if it has one."""
    cap = config.final_logit_softcapping
    if cap is None:
        return logits
    return (logits / cap).tanh() * cap
