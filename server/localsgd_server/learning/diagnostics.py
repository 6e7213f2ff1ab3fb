"""What a round says about the clients: drift, heterogeneity, alignment and where the time went."""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence

from localsgd_common.limits import MAX_LOCAL_STEPS
from localsgd_common.status import ClientRound, Metrics, RoundRecord
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.combine import Spread
from localsgd_server.learning.updates import Turnout, Update

# The sites' figures for their noise are expectations, which ignore that training undoes some of it.
# So this share of the measured drift always stays.
UNRESOLVED = 0.02
# How many times more drift than noise alone would explain counts as dominating.
DRIFT_DOMINATES = 3.0


def as_metrics(metrics: Iterable[pb.Metric]) -> Metrics:
    return {each.name: each.value if math.isfinite(each.value) else None for each in metrics}


def shown(metrics: Iterable[pb.Metric]) -> Metrics:
    """Return those of a site's metrics that are its own values, and not a secure sum's."""
    return as_metrics(each for each in metrics if not each.hidden)


def summed_by_site(by_site: Mapping[str, Iterable[pb.Metric]]) -> dict[str, list[str]]:
    """Return the metrics that each site has in a secure sum, if it has any."""
    summed = {
        name: [each.name for each in metrics if each.hidden and math.isfinite(each.value)]
        for name, metrics in by_site.items()
    }
    return {name: metrics for name, metrics in summed.items() if metrics}


def is_withheld(metric: pb.Metric) -> bool:
    """Whether the site has a finite value, which no secure sum has taken in."""
    return metric.hidden and math.isnan(metric.value)


def unknown_means(by_site: Iterable[Iterable[pb.Metric]]) -> Metrics:
    """Return None for each withheld metric. A mean of the sites that show theirs would mislead."""
    return {each.name: None for metrics in by_site for each in metrics if is_withheld(each)}


def weighted_means(
    by_client: Sequence[Mapping[str, float | None]], weights: Sequence[float]
) -> Metrics:
    """Average each metric over the clients that have a finite value for it."""
    sums: dict[str, list[float]] = {}
    for metrics, weight in zip(by_client, weights, strict=True):
        for name, value in metrics.items():
            total = sums.setdefault(name, [0.0, 0.0])
            if value is not None:
                total[0] += weight * value
                total[1] += weight
    return {
        name: total / weight if weight and math.isfinite(total) else None
        for name, (total, weight) in sums.items()
    }


def cancellation(record: RoundRecord) -> float:
    """Return the drift over what M unrelated updates would have, which is (M − 1)‖Δ‖²."""
    by_chance = _other_sites(record) * record.update_norm**2
    return record.drift / by_chance if by_chance else 0.0


def likeness(record: RoundRecord) -> float:
    """Return about the mean cosine between two sites' updates, or 0 where that is negative.

    The noise of differential privacy counts as shared, which keeps `auto` from amplifying it.
    """
    shared, others = record.update_norm**2, _other_sites(record)
    total = shared + record.drift
    return max(0.0, (shared - record.drift / others) / total) if total else 0.0


def _other_sites(record: RoundRecord) -> float:
    """Return M − 1, where M equal sites would average as much noise away as these do."""
    return max(1.0, 1 / sum(client.weight**2 for client in record.clients) - 1)


def round_cost(record: RoundRecord) -> float | None:
    """Return the time that the round took beyond its slowest client's steps, in such steps.

    Under `overlap`, that includes the time that those steps hid.
    """
    slowest = max(record.clients, key=lambda client: client.compute_seconds)
    if not ((computing := slowest.compute_seconds) > 0 and slowest.timed_itself):
        return None
    hidden = computing - max(c.compute_seconds - c.overlapped_seconds for c in record.clients)
    cost = (record.seconds + hidden) / computing - 1
    return min(max(0.0, cost) * record.local_steps, MAX_LOCAL_STEPS)


def describe_round(
    plan: pb.Plan,
    updates: Sequence[Update],
    shares: Sequence[float],
    spread: Spread,
    combined: float,
    turnout: Turnout,
    seconds: float,
) -> RoundRecord:
    """Return the record of a round, whose mean update has the squared length `combined`."""
    clients = []
    step_sum = site_rate = corrections = noise = 0.0
    drift = spread.drift
    by_site = spread.by_site or [(0.0, 0.0)] * len(updates)
    for update, share, (norm_squared, dot) in zip(updates, shares, by_site, strict=True):
        report = update.report
        step_sum += share * report.step_sum
        site_rate += share * report.peak_rate * min(1.0, report.effort / max(1, report.steps))
        corrections += share * report.correction_norm_squared
        noise += share * (1 - share) * report.noise_squared
        transfer = report.download_seconds + update.upload_seconds
        if report.overlapped_seconds:  # Only what the steps did not hide took any time.
            transfer = min(transfer, max(0.0, seconds - report.compute_seconds))
        lengths = math.sqrt(norm_squared) * math.sqrt(combined)
        clients.append(
            ClientRound(
                name=update.name,
                weight=share,
                steps=report.steps,
                compute_seconds=report.compute_seconds,
                overlapped_seconds=report.overlapped_seconds,
                timed_itself=not report.HasField("spent"),
                transfer_seconds=transfer,
                wait_seconds=max(0.0, seconds - report.compute_seconds - transfer),
                bytes_up=report.total_bytes,
                bytes_down=update.bytes_down,
                update_norm=math.sqrt(norm_squared) if spread.by_site else None,
                alignment=max(-1.0, min(1.0, dot / lengths)) if lengths else None,
                metrics=shown(report.metrics),
            )
        )
    noise = min(noise, (1 - UNRESOLVED) * drift)
    drift -= noise
    # c_m − c tends to ∇f_m(x*). Without it, drift per unit step shows the same spread of
    # gradients, but understates it, since each client's gradient shrinks as it drifts.
    strength = plan.control_strength
    heterogeneity = corrections / strength**2 if corrections and strength else None
    biased = heterogeneity is None
    if noise and not biased:  # The control variates carry noise too, by no known amount.
        heterogeneity, biased = None, True
    elif biased and step_sum and all(update.report.step_sum for update in updates):
        heterogeneity = drift / step_sum / step_sum
    mean_steps = round(sum(client.weight * client.steps for client in clients))
    logged = [each.report.metrics for each in updates]
    return RoundRecord(
        round=plan.round,
        finished_at=time.time(),
        seconds=seconds,
        local_steps=mean_steps if plan.seconds or plan.local_epochs else plan.local_steps,
        site_rate=site_rate,
        correction=plan.correction,
        correction_strength=strength,
        outer_momentum=0.0,
        clients=clients,
        missing=turnout.missing,
        rejected=turnout.rejected,
        metrics=weighted_means(list(map(as_metrics, logged)), shares) | unknown_means(logged),
        summed=summed_by_site({each.name: each.report.metrics for each in updates}),
        config=json.loads(plan.config) if plan.config else {},
        update_norm=math.sqrt(combined),
        drift=drift,
        noise=noise,
        heterogeneity=heterogeneity,
        heterogeneity_biased=biased,
    )
