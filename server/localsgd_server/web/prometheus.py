"""`/metrics`. A label's values are a fixed set, or metrics' or sites' names, which a run limits."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from localsgd_common.hub import Activity, HubStatus
from localsgd_common.status import ClientState, EventKind, RunState, Status
from localsgd_server.web.schema import Holdup


@dataclass
class RunCollector(Collector):
    status: Status
    event_counts: Mapping[str, int]
    holdup: Holdup

    def collect(self) -> Iterator[Metric]:
        status = self.status
        for name, meaning, value in [
            ("committed_rounds", "Rounds that are on disk.", status.round),
            ("planned_rounds", "Rounds to train.", status.rounds),
            ("best_round", "The round of the best model.", status.best_round),
            ("complete_round", "The last round that had every site.", status.complete_round),
            ("local_steps", "Optimizer steps between averages.", status.local_steps),
            ("local_steps_automatic", "1 while the run chooses H.", status.round_length == "auto"),
            ("slow_clients", "Clients that hold the run up.", len(self.holdup.slow)),
            ("slow_clients_cost_ratio", "The share of a round that they cost.", self.holdup.saving),
            ("round_duration_seconds", "Moving average of recent rounds.", status.round_seconds),
            ("estimated_finish_timestamp_seconds", "When it should end.", status.estimated_finish),
            ("drift", "Mean squared distance of the clients from their average.", status.drift),
            (
                "heterogeneity",
                "Estimated variance of the clients' gradients.",
                status.heterogeneity,
            ),
            ("model_bytes", "Size of what trains.", status.model_bytes),
        ]:
            if value is not None:
                yield GaugeMetricFamily(f"localsgd_{name}", meaning, value)

        states: dict[str, int] = {state: state == status.state for state in get_args(RunState)}
        yield _gauge("state", "1 for the state that the run is in.", "state", states)
        present = Counter(client.state for client in status.clients)
        clients = {state: present[state] for state in get_args(ClientState)}
        yield _gauge("clients", "Clients in each state.", "state", clients)
        yield _gauge("metric", "The latest value of each metric.", "name", status.metrics)
        shares = {name: each.sites / max(each.of, 1) for name, each in status.coverage.items()}
        yield _gauge("metric_coverage_ratio", "The share of sites behind it.", "name", shares)
        if spent := {c.name: c.epsilon for c in status.clients if c.epsilon is not None}:
            yield _gauge("privacy_epsilon", "The ε that a site's data has spent.", "client", spent)
        if status.evaluation:
            metrics = status.evaluation.metrics
            yield _gauge("evaluation", "The latest evaluation.", "name", metrics)
            worst = {name: client.value for name, client in status.evaluation.worst.items()}
            yield _gauge("evaluation_worst", "Its worst client's value.", "name", worst)

        traffic = CounterMetricFamily(
            "localsgd_transferred_bytes", "Bytes from and to clients.", labels=["direction"]
        )
        traffic.add_metric(["up"], sum(client.bytes_up for client in status.clients))
        traffic.add_metric(["down"], sum(client.bytes_down for client in status.clients))
        yield traffic
        yield CounterMetricFamily("localsgd_rollbacks", "Returns to a round.", status.rollbacks)
        missed = sum(client.rounds_missed for client in status.clients)
        yield CounterMetricFamily("localsgd_missed_rounds", "Summed over clients.", missed)
        events = CounterMetricFamily("localsgd_events", "Recorded events.", labels=["kind"])
        for kind in get_args(EventKind):
            events.add_metric([kind], self.event_counts.get(kind, 0))
        yield events


@dataclass
class HubCollector(Collector):
    status: HubStatus

    def collect(self) -> Iterator[Metric]:
        runs = {str(state): count for state, count in self.status.runs.items()}
        yield _gauge("hub_runs", "Runs in each state.", "state", runs)
        present = Counter(site.activity for site in self.status.sites)
        sites = {activity: present[activity] for activity in get_args(Activity)}
        yield _gauge("hub_sites", "Invited sites, by what they are doing.", "activity", sites)
        if running := self.status.running:
            yield _gauge("hub_running", "1 for the run whose turn it is.", "run", {running.name: 1})


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"localsgd_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], math.nan if value is None else value)
    return family
