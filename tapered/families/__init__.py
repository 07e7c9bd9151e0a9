"""The decoders that can be tapered: those listed, those detected, and those that users register."""

import transformers  # noqa: F401  (first, since it sets off the registration that imports the files here)

from ..importing import lazy_names

__getattr__ = lazy_names(
    __name__,
    {
        "Mlp|Attention": ".parts",
        r"FAMILIES|DETECTED|Family|TaperedError|Tapered\w+|family_\w+|\w+_class|register": ".lookup",
    },
)
