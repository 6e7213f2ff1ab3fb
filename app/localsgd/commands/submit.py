"""`localsgd submit`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from localsgd.file_options import Switch
from localsgd.settings_flags import with_settings_flags
from localsgd_common.errors import SettingsError
from localsgd_common.settings import Settings, check_names, given_settings
from localsgd_common.settings.fields import NetworkSettings, read_value

_OF_A_RUN = Settings.model_fields.keys() - NetworkSettings.model_fields.keys()
Repeated = Annotated[list[str] | None, Parameter(negative=())]


@partial(with_settings_flags, offered=_OF_A_RUN)
def submit(
    file: Path | None = None,
    /,
    *,
    name: str,
    dir: Path = Path("hub"),
    sites: Repeated = None,
    site_task: str = "",
    init_from: str | None = None,
    evaluate: Switch = False,
    sweep: Repeated = None,
    resume: Switch = False,
    wait: Switch = False,
    **flags: Any,
) -> None:
    """Queue a run at a hub. It becomes the ordinary run folder DIR/runs/NAME.

    It takes the settings of `localsgd server`, but `clients` defaults to all of its sites, and
    `grace` to 60.

    Parameters
    ----------
    file
        A TOML file of settings.
    name
        The run's name. A sweep's runs are NAME-1, NAME-2 and so on.
    dir
        The hub's folder.
    sites
        Who takes part, as in alice,bob. Default: all who have an invite now.
    site_task
        Which of its tasks each site starts.
    init_from
        Begin with the final model of this run of the hub; NAME:best takes its best.
    evaluate
        Only evaluate the model of --init or --init-from, at every site.
    sweep
        As in local_steps=5,20 or config.lr=0.1,0.01. Each combination of values is one run.
    resume
        Queue the run or sweep NAME again: what failed, was cancelled, or gets more --rounds.
    wait
        Follow it until it is over. Exits with 1 unless it finishes.
    """
    from localsgd import queue_view, queueing

    given = given_settings(file, flags)
    check_names(given)
    queued = queueing.submit(
        dir,
        name,
        sites=" ".join(sites or ()).replace(",", " ").split(),
        site_task=site_task,
        init_from=init_from,
        evaluate=evaluate,
        sweep=_read_sweep(sweep or []),
        resume=resume,
        # The hub's own settings may be in the same variables or file.
        **{key: value for key, value in given.items() if key in _OF_A_RUN},
    )
    names = " to ".join(dict.fromkeys([queued[0].name, queued[-1].name]))
    print(f"Queued {names}, for {', '.join(queued[0].sites)}.", flush=True)
    if wait:
        queue_view.watch_runs(dir, name)
    else:
        queue_view.warn_if_stopped(dir)


def _read_sweep(flags: list[str]) -> dict[str, list[Any]]:
    sweep: dict[str, list[Any]] = {}
    for flag in flags:
        key, equals, text = (part.strip() for part in flag.partition("="))
        if not (key and equals):
            raise SettingsError(f"--sweep takes NAME=VALUE,VALUE, not {flag!r}")
        values = read_value(f"[{text}]")
        if not isinstance(values, list):
            values = [read_value(each.strip()) for each in text.split(",")]
            if any(isinstance(v, str) and re.search(r"""^$|^["'[{]""", v) for v in values):
                raise SettingsError(f"cannot tell the values of {flag!r} apart; quote all its text")
        key = key if key.startswith("config.") else key.replace("-", "_")
        sweep.setdefault(key, []).extend(values)
    return sweep
