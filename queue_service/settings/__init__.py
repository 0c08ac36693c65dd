"""The service's settings: one YAML file, with overrides from the environment."""

from queue_service.settings.kafka import KafkaSettings
from queue_service.settings.loading import SettingsError, load_settings, parse_settings
from queue_service.settings.models import ModelSettings
from queue_service.settings.postgres import PostgresSettings
from queue_service.settings.service import Settings
from queue_service.settings.sources import SourceSettings

__all__ = [
    "KafkaSettings",
    "ModelSettings",
    "PostgresSettings",
    "Settings",
    "SettingsError",
    "SourceSettings",
    "load_settings",
    "parse_settings",
]
