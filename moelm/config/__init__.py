"""Settings: their types and limits, presets, and the size of the model that they describe. No torch here."""

from moelm.config.layout import check_layout, lay_out
from moelm.config.loading import PRESETS, differences, load_settings, override, stated_values
from moelm.config.settings import ModelSettings, MoESettings, Settings, TrainSettings
from moelm.config.size import Size, measure

__all__ = [
    "PRESETS",
    "MoESettings",
    "ModelSettings",
    "Settings",
    "Size",
    "TrainSettings",
    "check_layout",
    "differences",
    "lay_out",
    "load_settings",
    "measure",
    "override",
    "stated_values",
]
