"""From a preset or a TOML file, and `section.key=value` words, to checked settings."""

import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moelm.config.settings import Settings
from moelm.errors import MoelmError, suggest

PRESETS = ("nano", "tiny", "small", "fine", "mixtral-8x7b")


def load_settings(
    source: str | Settings = "nano",
    overrides: Iterable[str] = (),
    *,
    defaults: Mapping[str, Any] | None = None,
    inherited: Mapping[str, Any] | None = None,
) -> Settings:
    """Each beats the one before: other `defaults`, a preset or TOML file, values `inherited`, and the overrides."""
    values = source.flat() if isinstance(source, Settings) else _read(source)
    return _validate(dict(defaults or {}) | values | dict(inherited or {}) | dict(map(_parse, overrides)))


def stated_values(source: str, overrides: Iterable[str]) -> dict[str, Any]:
    """What the user wrote, in a TOML file of their own or as overrides; not what a preset brings."""
    return ({} if source in PRESETS else _read(source, with_preset=False)) | dict(map(_parse, overrides))


def override(settings: Settings, values: Mapping[str, Any]) -> Settings:
    return load_settings(settings, inherited=values)


def differences(old: Settings, new: Settings) -> dict[str, str]:
    """For each `section.key` that differs, a phrase that says how."""
    before, after = old.flat(), new.flat()
    return {key: f"{key} was {before[key]} and is now {value}" for key, value in after.items() if value != before[key]}


def _read(source: str, with_preset: bool = True) -> dict[str, Any]:
    """A file's values under their `section.key`, on top of those of the `preset` that it names."""
    file = files("moelm.config") / "presets" / f"{source}.toml" if source in PRESETS else Path(source)
    if not file.is_file():
        raise MoelmError(f"{source} is neither a TOML file nor a preset; {suggest(source, PRESETS)}")
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise MoelmError(f"{source} is not valid TOML: {error}") from error
    values = {}
    if (preset := document.pop("preset", None)) is not None:
        if preset not in PRESETS:
            raise MoelmError(f"{source} names an unknown preset, {preset}; {suggest(str(preset), PRESETS)}")
        values = _read(preset) if with_preset else {}
    for name, section in document.items():
        values |= (
            {f"{name}.{key}": value for key, value in section.items()} if isinstance(section, dict) else {name: section}
        )
    return values


def _parse(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals:
        raise MoelmError(f"a setting is written section.key=value, not {word!r}")
    value: Any = text
    with suppress(tomllib.TOMLDecodeError):  # A bare word is a string.
        value = tomllib.loads(f"value = {text}")["value"]
    return key, value


def _validate(values: Mapping[str, Any]) -> Settings:
    defaults = Settings().flat()
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if key not in defaults:
            elsewhere = [known for known in defaults if known.split(".")[1] == key.split(".")[-1]]
            raise MoelmError(f"unknown setting {key}; {suggest((elsewhere or [key])[0], defaults)}")
        # TOML has no null.
        if str(value).lower() in ("none", "null") or (value == "auto" and defaults[key] is None):
            value = None
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    try:
        return Settings.model_validate(sections)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "value_error":
            raise MoelmError(str(fault["ctx"]["error"])) from error
        key = ".".join(map(str, fault["loc"][:2]))
        raise MoelmError(f"{key}={values[key]}: {fault['msg'].replace('Input', 'the value')}") from error
