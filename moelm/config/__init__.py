"""Settings: their types and limits, presets, and the size of the model that they describe. No torch here."""

from moelm.config.loading import PRESETS, differences, load_settings, override
from moelm.config.settings import ModelSettings, MoESettings, Settings, TrainSettings
from moelm.config.size import Size, measure

__all__ = [
    "PRESETS",
    "MoESettings",
    "ModelSettings",
    "Settings",
    "Size",
    "TrainSettings",
    "differences",
    "load_settings",
    "measure",
    "override",
]
