"""Runs side by side, best first, with whatever makes their figures unlike."""

import json
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

from localsgd_common.errors import SettingsError
from localsgd_common.status import metric_sign
from localsgd_common.text import some
from localsgd_server.web.outcome import LOGGED, Outcome, RunReading, Score, Source
from localsgd_server.web.view import HubView

Value = TypeVar("Value", bound=Hashable)

# Under another value of one of these, a metric of the same name measures something else.
_DEFINE_THE_SCORE = ("site_task", "target", "task", "weighting")


class Comparison(BaseModel):
    metric: str | None = Field(description="What ranks the runs; null if none has any metric.")
    mode: Literal["min", "max"]
    differing: list[str] = Field(description="The settings in which the runs differ.")
    runs: list[Outcome] = Field(
        description="Best first. Those with other sites or tasks follow, then those with no score."
    )


def hub_sources(hub: HubView, names: Collection[str]) -> list[Source]:
    """Return the hub's runs with these names or of these sweeps, or with no names all."""
    runs = hub.runs()
    known = {name for run in runs for name in (run.name, run.sweep)}
    if unknown := [name for name in names if name not in known]:
        raise SettingsError(f"the hub has no run or sweep called {unknown[0][:100]!r}")
    named = (run for run in runs if not names or run.name in names or run.sweep in names)
    return [Source(run.name, hub.folder(run.name), run) for run in named]


def compare(sources: Iterable[Source], metric: str | None = None) -> Comparison:
    """Rank runs by `metric`. The default is the one that most of them pick their best model by."""
    readings = [RunReading(source) for source in sources]
    runs = [reading.outcome for reading in readings]
    known = list(dict.fromkeys(name for run in runs for name in run.metrics))
    if metric and known and metric not in known:
        raise SettingsError(f"no run has the metric {metric!r}; they have {', '.join(known)}")
    own = [run.metric for run in runs if run.metric in run.metrics]
    logged = [name for name in [f"{LOGGED}loss", *known] if name in known]
    metric = metric or _usual(own) or next(iter(logged), None)
    sign = 1
    if metric:
        sign = _usual([_sign(run) for run in runs if run.metric == metric]) or metric_sign(metric)
        for reading in readings:
            reading.score(metric, sign)
            _mark_metric(reading.outcome, metric, sign)
    outsiders = _mark_sites(runs) | _mark_tasks(runs)
    _mark_twins(readings)

    def rank(run: Outcome) -> tuple[bool, bool, float]:
        value = score.value if (score := _ranked(run)) else None
        return value is None, run.name in outsiders, -sign * (value or 0)

    return Comparison(
        metric=metric,
        mode="max" if sign > 0 else "min",
        differing=_differing(runs),
        runs=sorted(runs, key=rank),
    )


def _usual(values: Sequence[Value]) -> Value | None:
    """The most common, and of several such the first."""
    return Counter(values).most_common(1)[0][0] if values else None


def _ranked(run: Outcome) -> Score | None:
    return run.best or run.final


def _sign(run: Outcome) -> int:
    mode = run.settings.get("metric_mode")
    return metric_sign(run.metric or "", mode if isinstance(mode, str) else None)


def _mark_metric(run: Outcome, metric: str, sign: int) -> None:
    if run.final is None:
        if run.metrics or run.state == "finished":
            run.warn("no score", f"it has no {metric}")
    elif run.metric not in (None, metric) and run.best:
        text = f"its best model was picked by {run.metric}, and may not be the best by {metric}"
        run.warn("other metric", text)
    elif run.metric == metric and _sign(run) != sign:
        run.warn(
            "other metric", f"it took a {'higher' if sign < 0 else 'lower'} {metric} as better"
        )


def _mark_sites(runs: Sequence[Outcome]) -> set[str]:
    """Mark the runs whose sites or data are not the usual ones. Return those scored by others."""
    scorers = {run.name: tuple(score.sites) for run in runs if (score := _ranked(run))}
    usual = _usual(sorted(scorers.values(), key=len, reverse=True)) or ()
    trained = [tuple(sorted(run.examples.items())) for run in runs if run.round]
    usual_data = dict(_usual(sorted(trained, key=len, reverse=True)) or ())
    outsiders = {name for name, sites in scorers.items() if sites != usual}
    for run in runs:
        if run.name in outsiders:
            run.warn("other sites", f"it was scored {_unlike(scorers[run.name], usual)}")
        elif run.round and run.examples.keys() != usual_data.keys():
            run.warn("other sites", f"it was trained {_unlike(run.examples, usual_data)}")
        if run.best and run.final and run.best.sites != run.final.sites:
            unlike = _unlike(run.final.sites, run.best.sites)
            run.warn("other sites", f"unlike its best, its final score was taken {unlike}")
        if resized := [s for s, count in run.examples.items() if usual_data.get(s, count) != count]:
            run.warn("other data", f"{some(resized)} had another number of examples")
    return outsiders


def _mark_tasks(runs: Sequence[Outcome]) -> set[str]:
    """Mark and return the runs whose scores mean something else than most."""
    scored, outsiders = [run for run in runs if _ranked(run)], set()
    for name in _DEFINE_THE_SCORE:
        # Only a hub's runs have a `site_task`.
        values = {run.name: str(run.settings[name]) for run in scored if name in run.settings}
        usual = _usual(list(values.values()))
        for run in scored:
            if values.get(run.name, usual) != usual:
                run.warn("other task", f"it was scored under another `{name}`")
                outsiders.add(run.name)
    return outsiders


def _mark_twins(readings: Sequence[RunReading]) -> None:
    """A setting that nothing reads, such as a misspelt `config` name, gives the same run again."""
    first: dict[Hashable, Outcome] = {}
    for reading in readings:
        if (run := reading.outcome).state == "finished" and run.round and run.metrics:
            twin = first.setdefault(reading.all_scores(), run)
            if twin.settings != run.settings:
                text = f"it has other settings than {twin.name}, but exactly the same scores"
                run.warn("no effect", text)


def _unlike(sites: Collection[str], usual: Collection[str]) -> str:
    if not sites:
        return "by no site"
    parts = {"without": set(usual).difference(sites), "with": set(sites).difference(usual)}
    return " and ".join(f"{word} {some(names)}" for word, names in parts.items() if names)


def _differing(runs: Sequence[Outcome]) -> list[str]:
    """Return the settings that differ, led by those that set the most runs apart."""

    def exceptions(name: str) -> int:
        # A run that has not begun has only the settings that it was given, so it lacks none.
        known = (run for run in runs if run.folder or name in run.settings)
        values = Counter(json.dumps(run.settings.get(name), sort_keys=True) for run in known)
        return values.total() - max(values.values())

    names = dict.fromkeys(name for run in runs for name in run.settings)
    counts = Counter({name: exceptions(name) for name in names})
    return [name for name, count in counts.most_common() if count]
