"""`localsgd report`."""

from pathlib import Path

from localsgd.file_options import Repeated
from localsgd_common.errors import StorageError


def report(
    *, dir: Path = Path("run"), out: Path = Path("report.html"), reference: Repeated = ()
) -> None:
    """Write a finished no-code study as one HTML page, which needs no other file and no network.

    Parameters
    ----------
    dir
        The run folder.
    out
        The file to write.
    reference
        COLUMN=CATEGORY: what the column's other categories are compared with. For the target, it
        is the class that is no event.
    """
    from localsgd.report.study import read_study, render

    study = read_study(dir, reference)
    try:
        out.write_text(render(study), encoding="utf-8")
    except OSError as error:
        raise StorageError(f"cannot write {out}: {error.strerror}; use --out") from None
    print(f"Wrote {out}")
    if study.fit and not study.fit.is_converged:
        print("It gives no intervals; the page says why.")
