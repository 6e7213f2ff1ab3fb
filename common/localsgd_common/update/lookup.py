"""Finds a correction or a codec by its name, in whichever module of this package defines it."""

import importlib
import pkgutil
from typing import TypeVar

from localsgd_common import update
from localsgd_common.errors import ProtocolError

Found = TypeVar("Found")

_found: dict[tuple[type, str], type] = {}


def find(kind: type[Found], name: str) -> type[Found]:
    """Return `kind` or the subclass of it that has this `name`, which may come from the wire."""
    if (kind, name) not in _found:
        for module in pkgutil.iter_modules(update.__path__, f"{update.__name__}."):
            importlib.import_module(module.name)
        family = [kind]
        for member in family:
            family += member.__subclasses__()
        _found.update(
            {(kind, each.__dict__["name"]): each for each in family if "name" in vars(each)}
        )
    if (kind, name) not in _found:
        raise ProtocolError(
            f"this run uses the {kind.__name__.lower()} {name[:40]!r}, which this installation "
            "lacks; install the same version of localsgd as the coordinator"
        )
    return _found[kind, name]
