"""Gives a command one flag for each setting."""

import inspect
from collections.abc import Callable, Container
from typing import Annotated, Any, get_args

from cyclopts import Group, Parameter

from localsgd_common.settings.fields import GROUPS, Settings

Command = Callable[..., None]


def with_settings_flags(
    command: Command, offered: Container[str] = Settings.model_fields.keys()
) -> Command:
    """Replace the command's `**flags` with the `offered` fields of `Settings`.

    It receives only the flags that were given, as text, which `Settings` then validates as it does
    the file's values and the variables'.
    """
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    flags = []
    groups = {title: Group.create_ordered(title) for title in GROUPS}
    for title, name in ((t, n) for t, names in GROUPS.items() for n in names if n in offered):
        field = Settings.model_fields[name]
        repeatable = isinstance(field.default, tuple | dict)
        kind: Any = bool if field.annotation is bool else list[str] if repeatable else str
        obvious = field.default is None or field.default is False or repeatable
        default = "" if obvious else f" Default: {field.default}."
        one_of = f" One of: {', '.join(found)}." if (found := choices(field.annotation)) else ""
        described = Parameter(
            help=f"{field.description}{one_of}{default}",
            group=groups[title],
            negative=None if kind is bool else (),
            allow_leading_hyphen=name == "stop_at",
        )
        annotation = Annotated[kind | None, described]
        flags.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        )
    command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
    command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
    return command


def choices(annotation: Any) -> list[str]:
    """Return the words that a setting may be, if it is nothing but a choice of words."""
    options = get_args(annotation)
    nested = [word for option in options for word in choices(option)]
    words = [option for option in options if isinstance(option, str)] or nested
    return words if len(words) > 1 else []
