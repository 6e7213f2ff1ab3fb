"""Print docs/settings.md from the settings' own definitions. `make docs` runs this."""

import json

from localsgd.settings_flags import choices
from localsgd_common.settings.fields import GROUPS, Settings, lifetime

INTRODUCTION = """\
# Settings

<!-- Written by scripts/settings_reference.py; run `make docs` to update it. -->

Every setting belongs to the coordinator, and clients learn what they need when they join. Each can
be given in three ways. A flag overrides a variable, which overrides the file:

```sh
localsgd server run.toml                # local_steps = 50
LOCALSGD_LOCAL_STEPS=50 localsgd server
localsgd server --local-steps 50
```

An unknown key or `LOCALSGD_*` variable is an error that suggests the nearest name. In a variable,
separate the items of a list or table with commas. `--no-guard` turns a switch off.

When a run is resumed, a setting that is left out keeps the value that the run had, and so does one
that was changed through the REST API unless the command changes it too. The last column marks the
exceptions: a **fixed** setting is refused if it differs, and one that is **per start** returns to
its default unless it is given again."""


def reference() -> str:
    lines = [INTRODUCTION]
    for title, names in GROUPS.items():
        lines.append(
            f"\n## {title}\n\n| Setting | Default | Meaning | On resume |\n|---|---|---|---|"
        )
        lines += map(_row, names)
    return "\n".join(lines) + "\n"


def _row(name: str) -> str:
    field = Settings.model_fields[name]
    default = "" if field.default in (None, (), {}) else f"`{json.dumps(field.default)}`"
    meaning = field.description
    if words := choices(field.annotation):
        meaning += " One of " + ", ".join(f"`{word}`" for word in words) + "."
    return f"| `{name}` | {default} | {meaning} | {lifetime(name).value} |"


if __name__ == "__main__":
    print(reference(), end="")
