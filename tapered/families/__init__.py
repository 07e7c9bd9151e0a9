"""The decoders that can be tapered: those listed, those detected, and those that users register."""

from ..importing import lazy_names

__getattr__ = lazy_names(
    __name__,
    {
        "Mlp": ".parts",
        r"FAMILIES|DETECTED|Family|TaperedError|Tapered\w+|family_\w+|\w+_class|register": ".lookup",
    },
)
