"""A model's shape and the options that describe one: schedules, sizes, counting and `taper`."""

from ..importing import lazy_names

__getattr__ = lazy_names(
    __name__,
    {
        "AUTO_CLASSES|FORMAT_VERSION|MAX_WIDTH": "..modeling.configuration_tapered",
        "TaperedConfigMixin|check_format_version": "..modeling.configuration_tapered",
        "config_class": "..families.configs",
        r"Tapered\w+": "..families",
    },
)
