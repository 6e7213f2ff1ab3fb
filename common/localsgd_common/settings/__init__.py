"""The settings of a run: their fields, where they come from, and which may go together."""

from localsgd_common.settings.fields import Settings
from localsgd_common.settings.sources import check_names, given_settings, parse_settings

__all__ = ["Settings", "check_names", "given_settings", "parse_settings"]
