"""Short names for the types that pass between the folders."""

import os

from transformers import PreTrainedTokenizerBase

from .modeling.configuration_tapered import TaperedConfigMixin
from .modeling.heads_tapered import TaperedCausalLMMixin

Name = str | os.PathLike[str]  # a Hub name or a path
Config = TaperedConfigMixin
Model = TaperedCausalLMMixin
Tokenizer = PreTrainedTokenizerBase
