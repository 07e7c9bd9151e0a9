"""All that this code changes in transformers itself.

Each change only adds an entry under the name of a tapered class, so no stock model behaves differently for it.
"""

import contextlib

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def announce_language_model(model_class: type) -> None:
    """Make the parts of transformers that go by a class's name know this one."""
    name = model_class.__name__
    # Trainer's label smoothing shifts the labels only for the names in this table.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name] = name
    # `transformers serve` looks `architectures` up on the module, of which there are several copies with one type.
    # Where that is Python's own module type, it cannot be changed.
    with contextlib.suppress(TypeError):
        setattr(type(transformers), name, model_class)


def inherit_weight_names(model_class: type, stock_model_type: str) -> None:
    """Some families store a weight under another name than its module's. Tapered files keep the stock name."""
    stock_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(stock_model_type, "")
    renamings = get_checkpoint_conversion_mapping(stock_name)
    if renamings:
        register_checkpoint_conversion_mapping(model_class.__name__, renamings, overwrite=True)
