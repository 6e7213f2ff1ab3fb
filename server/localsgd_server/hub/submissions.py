"""Putting runs in a hub's queue and taking them out, with or without a running hub."""

import difflib
import hashlib
import itertools
import math
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.files import replacing
from localsgd_common.hub import QueuedRun, Submission
from localsgd_common.invite import check_name
from localsgd_common.limits import MAX_SWEEP_RUNS, PLAIN_NAME, PLAIN_NAME_RULE
from localsgd_common.settings.fields import NetworkSettings, Settings
from localsgd_common.settings.sources import check_names, parse_fields
from localsgd_server.federation.access_folder import AccessFolder
from localsgd_server.storage import resuming
from localsgd_server.storage.given import (
    FILES,
    ROUND_LENGTHS,
    check_given,
    check_steps_can_change,
    complete,
)
from localsgd_server.storage.queue import Queue, run_folder

# A standing site whose command has crashed starts it again, and says so when it gives up.
GRACE_SECONDS = 60.0
# Without these an earlier run's weights would belong to another model, or its sites be refused.
_INHERITED = ("target", "model", "task", "dictionary", "allow_different", "private", "frozen")


def submit(queue: Queue, submission: Submission, files_in: Path | None = None) -> list[QueuedRun]:
    """Queue all its runs or none. With `files_in`, its files must be plain names in that folder."""
    _check_plain(submission.name, "a run")
    if submission.site_task:
        _check_plain(submission.site_task, "a task")
    copies: dict[str, str] = {}
    points = [
        (varied, _with_copies(queue.directory, settings, files_in, copies))
        for varied, settings in _points(submission)
    ]
    with queue.transaction():
        if submission.resume:
            runs = _resumed(queue, submission, points[0][1])
        else:
            runs = list(_new_runs(queue, submission, points))
        for run in runs:
            queue.put(run)
    return runs


def cancel(queue: Queue, name: str) -> list[QueuedRun]:
    """Cancel a run, or what is left of a sweep. A running hub stops it within a moment."""
    with queue.transaction():
        named = select(queue, name)
        ending = {"state": "cancelled", "reason": "it was cancelled", "ended_at": time.time()}
        cancelled = [run.model_copy(update=ending) for run in named if not run.is_over]
        if not cancelled:
            raise SettingsError(f"{name} is over already")
        for run in cancelled:
            queue.put(run)
    return cancelled


def select(queue: Queue, name: str) -> list[QueuedRun]:
    """Return the run of this name, or the runs of the sweep."""
    runs = queue.runs()
    if found := [run for run in runs if name in (run.name, run.sweep)]:
        return found
    nearest = difflib.get_close_matches(name[:100], [run.name for run in runs], 1)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    raise SettingsError(f"{queue.directory} has no run called {name[:100]!r}{hint}")


def settings_of(directory: Path, run: QueuedRun) -> dict[str, Any]:
    """Return what `localsgd server` would have to be given for this run of the hub."""
    defaults = {"clients": len(run.sites), "grace": GRACE_SECONDS}
    files = {key: directory / str(path) for key in FILES if (path := run.settings.get(key))}
    if run.init_from:
        files["init"] = _model_file(directory, run.init_from)
    return defaults | run.settings | files


def _model_file(directory: Path, init_from: str) -> Path:
    name, _, which = init_from.partition(":")
    return run_folder(directory, name) / f"{which or 'model'}.safetensors"


def _check_plain(name: str, what: str) -> None:
    if not PLAIN_NAME.fullmatch(name):
        raise SettingsError(f"{name[:100]!r} cannot name {what}: use {PLAIN_NAME_RULE}")


def _points(submission: Submission) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the swept values and the settings of each run, in the form in which they are stored."""
    sweep = submission.sweep
    check_names(submission.settings)
    config = parse_fields({"config": submission.settings.get("config", {})}).config
    for key, values in sweep.items():
        _check_swept(key, values, sweep | submission.settings, config)
    if (count := math.prod(map(len, sweep.values()))) > MAX_SWEEP_RUNS:
        raise SettingsError(f"the sweep has {count:,} runs, and the limit is {MAX_SWEEP_RUNS:,}")
    for point in itertools.product(*sweep.values()):
        varied = dict(zip(sweep, point, strict=True))
        given: dict[str, Any] = dict(submission.settings)
        for key, value in varied.items():
            if key.startswith("config."):
                config = given["config"] = config | {key.removeprefix("config."): value}
            else:
                given[key] = value
        if own := sorted(given.keys() & NetworkSettings.model_fields):
            raise SettingsError(f"`{own[0]}` is the hub's own setting; give it to `localsgd hub`")
        yield varied, parse_fields(given).model_dump(mode="json", include=set(given))


def _check_swept(
    key: str, values: list[Any], given: Mapping[str, Any], config: Mapping[str, Any]
) -> None:
    """Refuse a sweep whose runs would only seem to differ."""
    group, _, name = key.partition(".")
    if group == "config" and not name:
        raise SettingsError("a sweep takes the values of `config` one by one, as `config.NAME`")
    if group != "config" and key not in Settings.model_fields:
        raise SettingsError(f"`{key}` is no setting; a value of `config` is `config.{key}`")
    if "." in name and isinstance(config.get(table := name.partition(".")[0]), dict):
        raise SettingsError(f"a sweep cannot reach into a table; give it all of `config.{table}`")
    if key == "local_steps":
        check_steps_can_change(given)
    if not values:
        raise SettingsError(f"the sweep has no values for `{key}`")
    [(value, count)] = Counter(map(repr, values)).most_common(1)
    if count > 1:
        raise SettingsError(f"the sweep has {value[:100]} for `{key}` more than once")


def _with_copies(
    directory: Path, settings: dict[str, Any], files_in: Path | None, copies: dict[str, str]
) -> dict[str, Any]:
    """Copy the files into the hub, so that a run gets them as they were when it was submitted."""
    for key in FILES:
        if (name := settings.get(key)) and name not in copies:
            if files_in:
                _check_plain(name, f"a file in {files_in}")
            copies[name] = _copy_in(directory, files_in / name if files_in else Path(name))
    return settings | {key: copies[settings[key]] for key in FILES if settings.get(key)}


def _copy_in(directory: Path, source: Path) -> str:
    try:
        with source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        copy = Path("inputs", digest, source.name)
        if not (directory / copy).exists():
            (directory / copy).parent.mkdir(parents=True, exist_ok=True)
            with replacing(directory / copy) as temporary:
                shutil.copyfile(source, temporary)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot copy {source} into the hub: {error}") from None
    return copy.as_posix()


def _new_runs(
    queue: Queue, submission: Submission, points: list[tuple[dict[str, Any], dict[str, Any]]]
) -> Iterator[QueuedRun]:
    name, first = submission.name, queue.next_position()
    taken = {each.lower() for run in queue.runs() for each in (run.name, run.sweep) if each}
    sites, inherited = _sites(queue.directory, submission.sites), _inherited(queue, submission)
    for index, (varied, settings) in enumerate(points):
        own = f"{name}-{index + 1}" if submission.sweep else name
        if taken & {name.lower(), own.lower()} or run_folder(queue.directory, own).exists():
            raise SettingsError(
                f"the name {name if name.lower() in taken else own} is taken; choose another, or "
                "carry that run on with `resume`"
            )
        if submission.evaluate and settings.setdefault("rounds", 0):
            raise SettingsError("a run that only evaluates takes no `rounds`")
        run = QueuedRun(
            name=own,
            state="queued",
            run_id=secrets.token_hex(8),
            position=first + index,
            settings=inherited | settings,
            sites=sites,
            site_task=submission.site_task,
            init_from=submission.init_from,
            sweep=name if submission.sweep else None,
            varied=varied,
            submitted_at=time.time(),
        )
        yield _checked(queue.directory, run)


def _sites(directory: Path, named: list[str]) -> list[str]:
    with closing(AccessFolder(directory)) as access:
        invited, has_invited = access.invited(), access.has_invited()
    for name in named:
        check_name(name)
        if has_invited and name not in invited:  # A hub with `insecure` has no invites.
            others = ", ".join(invited) or "nobody"
            raise SettingsError(f"{name} has no valid invite; those who do: {others}")
    if not (named or invited):
        raise SettingsError(f"nobody is invited; `localsgd invite NAME --dir {directory}` first")
    return sorted(set(named or invited))


def _inherited(queue: Queue, submission: Submission) -> dict[str, Any]:
    if submission.init_from is None:
        return {}
    name, colon, which = submission.init_from.partition(":")
    earlier = select(queue, name)[0]
    if earlier.name != name or (colon and which != "best"):
        raise SettingsError("`init_from` takes one run's NAME, or NAME:best")
    if earlier.state in ("failed", "cancelled"):
        raise SettingsError(f"{name} did not finish; `localsgd export` gives its last model")
    if (
        earlier.is_over
        and not (file := _model_file(queue.directory, submission.init_from)).exists()
    ):
        raise SettingsError(f"{name} has left no {file.name}")
    return {key: earlier.settings[key] for key in _INHERITED if key in earlier.settings}


def _resumed(queue: Queue, submission: Submission, changes: Mapping[str, Any]) -> list[QueuedRun]:
    """Of a sweep, take those that failed or were cancelled, or all if there are none."""
    named, directory = select(queue, submission.name), queue.directory
    if submission.model_dump(exclude={"name", "settings", "resume"}, exclude_defaults=True):
        raise SettingsError("`resume` changes only settings: no sweep, sites, task or first model")
    chosen = [run for run in named if run.state in ("failed", "cancelled")] or named
    first = queue.next_position()
    runs = [_changed(directory, run, changes, first + i) for i, run in enumerate(chosen)]
    for run in runs:
        resuming.let_go_on(directory, run, changes)
    return runs


def _changed(
    directory: Path, run: QueuedRun, changes: Mapping[str, Any], position: int
) -> QueuedRun:
    if not run.is_over:
        raise SettingsError(f"{run.name} is {run.state} already")
    resuming.check_changes(directory, run, changes)
    replaced = ROUND_LENGTHS if ROUND_LENGTHS & changes.keys() else ()
    settings = {k: v for k, v in run.settings.items() if k not in replaced} | dict(changes)
    if "config" in changes:
        settings["config"] = run.settings.get("config", {}) | changes["config"]
    now = complete(settings_of(directory, run.model_copy(update={"settings": settings})))
    again = {
        "state": "queued",
        "reason": "",
        "ended_at": None,
        "incomplete": False,
        "position": position,
        "settings": settings,
        "varied": {key: _value(now, key) for key in run.varied},
    }
    return _checked(directory, run.model_copy(update=again))


def _value(settings: Settings, key: str) -> Any:
    if key.startswith("config."):
        return settings.config[key.removeprefix("config.")]
    return settings.model_dump(mode="json")[key]


def _checked(directory: Path, run: QueuedRun) -> QueuedRun:
    """Refuse now what would fail when its turn came, perhaps hours later."""
    given = settings_of(directory, run)
    try:
        if run.init_from and run.settings.get("init"):
            raise SettingsError("give `init` or `init_from`, not both")
        check_given(settings := complete(given), given)
        if settings.clients > len(run.sites):
            raise SettingsError(
                f"`clients` is {settings.clients}, and it has {len(run.sites)} sites"
            )
        if strangers := set(settings.required).difference(run.sites):
            raise SettingsError(f"`required` names {min(strangers)}, which is not among its sites")
    except SettingsError as error:
        point = ", ".join(f"{key} = {value}" for key, value in run.varied.items())
        raise SettingsError(f"with {point}: {error}" if point else str(error)) from None
    return run.model_copy(update={"rounds": settings.rounds})
