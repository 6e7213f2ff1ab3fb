"""`localsgd export`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def export(
    *,
    dir: Path = Path("run"),
    out: Path = Path("model.safetensors"),
    round: int | None = None,
    trained_only: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Write a committed model of a live or stopped run, as safetensors.

    Parameters
    ----------
    dir
        The run folder.
    out
        The file to write.
    round
        Take the latest kept round at or before this one. Default: the last.
    trained_only
        Leave out frozen weights, such as the base under an adapter.
    """
    from localsgd_server.storage.models import export_model

    provenance = export_model(dir, out, round, trained_only=trained_only)
    lacking = f", which went without {', '.join(provenance.absent)}," if provenance.absent else ""
    print(f"Wrote the model after round {provenance.round}{lacking} to {out}")
