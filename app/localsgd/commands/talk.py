"""`localsgd talk`."""

from pathlib import Path

from localsgd.file_options import FileOptions
from localsgd_common.errors import SettingsError


def talk(
    data: Path, /, *, clients: int = 12, steps: int = 32_000, out: Path = Path("talk")
) -> None:
    """Reproduce the plots of the talk "Local SGD for non-i.i.d. data".

    Parameters
    ----------
    data
        A LIBSVM file with two classes. The talk uses `mushrooms`, from the LIBSVM data sets.
    clients
        How many shards to cut the rows into, in their order.
    steps
        Local steps in each run.
    out
        The folder for the plots and the table.
    """
    from localsgd.simulation.report import print_table, writing_to
    from localsgd.simulation.talk import Logistic, reproduce

    if steps < 1:
        raise SettingsError(f"--steps cannot be {steps}")
    task = Logistic.from_source(FileOptions().read(data), clients)
    with writing_to(out):
        print(f"L = {task.smoothness:.7g}, f* = {task.value(task.optimum):.9g}", flush=True)
    print_table(reproduce(task, steps, out))
    print(f"The plots are in {out}")
