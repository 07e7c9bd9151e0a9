"""Commands work on a multimodal model's text decoder, as a causal language model. These are its weights in each."""

import torch
from transformers import PreTrainedModel

from ..aliases import Config
from ..configuration.counting import empty_model


def text_names(whole: PreTrainedModel, config: Config) -> dict[str, str]:
    """From the prefixes of the decoder's and the head's weights in `whole` to those in a model of the text alone."""
    own = empty_model(config)
    decoder = next(name for name, part in whole.named_modules() if isinstance(part, config.family.stock_model()))
    heads = (next(name for name, part in m.named_modules() if part is m.get_output_embeddings()) for m in (whole, own))
    return {f"{decoder}.": f"{own.base_model_prefix}.", f"{next(heads)}.": f"{next(heads)}."}


def renamed(weights: dict[str, torch.Tensor], prefixes: dict[str, str]) -> dict[str, torch.Tensor]:
    """Only those that have one of the prefixes."""
    pairs = ((name, old) for name in weights for old in prefixes if name.startswith(old))
    return {prefixes[old] + name.removeprefix(old): weights[name] for name, old in pairs}


def text_weights(whole: PreTrainedModel, config: Config) -> dict[str, torch.Tensor]:
    return renamed(whole.state_dict(), text_names(whole, config))


def whole_weights(whole: PreTrainedModel, text: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Those of `whole`, with its decoder's and head's replaced by those of `text`."""
    prefixes = text_names(whole, text.config)
    others = {name: weight for name, weight in whole.state_dict().items() if not name.startswith(tuple(prefixes))}
    return others | renamed(text.state_dict(), {new: old for old, new in prefixes.items()})
