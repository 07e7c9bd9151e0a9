"""What a checkpoint ships: the files named `*_tapered.py`, which import only each other, torch and transformers."""

import transformers  # noqa: F401  (first, since it sets off the registration that imports the files here)

from ..importing import lazy_names

__getattr__ = lazy_names(
    __name__,
    {
        "TaperedError": ".errors_tapered",
        "TaperedConfigMixin": ".configuration_tapered",
        "Tapered(PreTrained|Model|Layer)Mixin": ".modeling_tapered",
        r"Tapered\w+Mixin": ".heads_tapered",
        # Releases have offered these here. No shipped file imports this one, so none comes to depend on them.
        r"Tapered\w+|model_class": "..families",
    },
)
