"""What the settings of all networks share."""

from collections.abc import Mapping
from typing import Any, TypeVar

Settings = TypeVar("Settings")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def as_settings(kind: type[Settings], given: Settings | Mapping[str, Any]) -> Settings:
    """Settings as they are, or from their JSON form in nnU-Net's plans."""
    return kind(**{key: _frozen(value) for key, value in given.items()}) if isinstance(given, Mapping) else given


def preset_named(presets: Mapping[str, Settings], name: str) -> Settings:
    if name not in presets:
        raise ValueError(f"unknown preset {name!r}: choose from {', '.join(presets)}")
    return presets[name]
