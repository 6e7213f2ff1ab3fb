"""Reads settings from a file, variables and flags, and says what is wrong in the user's terms."""

import difflib
import os
import reprlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from localsgd_common.errors import SettingsError
from localsgd_common.settings.compatibility import check_compatible
from localsgd_common.settings.fields import Settings

ENVIRONMENT_PREFIX = "LOCALSGD_"

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100


def check_names(values: Mapping[str, Any]) -> None:
    for key in values:
        if key not in Settings.model_fields:
            nearest = difflib.get_close_matches(key.lower(), Settings.model_fields, 1, 0.4)
            hint = f"; did you mean `{nearest[0]}`?" if nearest else ""
            raise SettingsError(f"unknown setting `{key}`{hint}")


def parse_fields(values: Mapping[str, Any]) -> Settings:
    """Validate each of `values` by itself."""
    check_names(values)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        wanted = (problem["msg"] for problem in error.errors() if problem["loc"][0] == key)
        messages = (message.removeprefix("Value error, ") for message in wanted)
        problems = ", or ".join(message[0].lower() + message[1:] for message in messages)
        raise SettingsError(f"`{key}` cannot be {_brief.repr(values[key])}: {problems}") from None


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate `values`, each by itself and all together."""
    settings = parse_fields(values)
    check_compatible(settings)
    return settings


def given_settings(file: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the user set: flags override variables, which override the file."""
    in_file: dict[str, Any] = {}
    if file is not None:
        try:
            in_file = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise SettingsError(f"cannot read {file}: {error}") from None
    variables = {
        name.removeprefix(ENVIRONMENT_PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(ENVIRONMENT_PREFIX) and value and name != "LOCALSGD_TOKEN"
    }
    values = in_file | variables | dict(flags)
    # `config` is overridden one name at a time.
    for source in (in_file, variables, flags):
        if "config" in source:
            table = parse_fields({"config": source["config"]}).config
            earlier = values["config"] if isinstance(values["config"], dict) else {}
            values["config"] = earlier | table
    return values
