"""The values of `compression`, each with what it takes away from the rest of a run.

Each but `none` is the `name` of a `Codec` in `update/`. They are listed here so that settings can
be checked without importing torch.
"""

from localsgd_common.settings.needs import Need

CODECS: dict[str, list[Need]] = {
    "none": [],
    "bf16": [],
    "int8": [],
    "int4": [],
    "top-k": [Need.EVERY_VALUE],
}
