"""Print docs/settings.md from the settings' own definitions. `make docs` runs this."""

import json

from localsgd.settings_flags import choices
from localsgd_common.settings import Settings
from localsgd_server.run_folder import FIXED, NOT_REMEMBERED, PICK_THE_BEST

ON_RESUME = {
    "fixed": FIXED,
    "fixed once there is a best model": PICK_THE_BEST,
    "per start": NOT_REMEMBERED,
}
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
separate the patterns of `private` with commas.

When a run is resumed, a setting that is left out keeps the value that the run had, and so does one
that was changed through the REST API unless the command changes it too. The last column marks the
exceptions: a **fixed** setting is refused if it differs, and one that is **per start** returns to
its default unless it is given again.

| Setting | Default | Meaning | On resume |
|---|---|---|---|"""


def reference() -> str:
    lines = [INTRODUCTION]
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, ()) else f"`{json.dumps(field.default)}`"
        meaning = field.description
        if words := choices(field.annotation):
            meaning += " One of " + ", ".join(f"`{word}`" for word in words) + "."
        resume = next((rule for rule, names in ON_RESUME.items() if name in names), "")
        lines.append(f"| `{name}` | {default} | {meaning} | {resume} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
