"""The shape options, the schedules, `taper`, and the families."""

from ..importing import lazy_names

_SHIPPED = "AUTO_CLASSES|FORMAT_VERSION|MAX_WIDTH|TaperedConfigMixin|check_format_version"
__getattr__ = lazy_names(
    __name__, {_SHIPPED: "..modeling.configuration_tapered", r"Tapered\w+|config_class": "..families.lookup"}
)
