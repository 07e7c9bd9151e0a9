"""The decoders that can be tapered: those listed, those detected, and those that users register."""

import transformers  # noqa: F401  (first, since it sets off the registration that imports the files here)

from ..importing import lazy_names

__getattr__ = lazy_names(
    __name__,
    {
        "Family|Mlp|Attention": "..modeling.family_tapered",
        "TaperedError": "..errors",
        "FAMILIES": ".listed",
        r"DETECTED|Tapered\w+|family_with_class|register": ".registration",
        "config_class|model_class|stock_causal_class": ".configs",
        "family_of|family_for": ".lookup",
    },
)
