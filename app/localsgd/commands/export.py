"""`localsgd export`."""

from pathlib import Path


def export(*, dir: Path = Path("run"), out: Path = Path("model.safetensors")) -> None:
    """Write the last committed model of a live or stopped run, as safetensors.

    Parameters
    ----------
    dir
        The run folder.
    out
        The file to write.
    """
    from localsgd_server.storage.models import export_model

    print(f"Wrote the model after round {export_model(dir, out)} to {out}")
