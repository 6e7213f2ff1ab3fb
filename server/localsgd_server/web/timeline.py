"""Where the time of some rounds went, and which sites hold the run up."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from localsgd_common.status import RoundRecord
from localsgd_server.web.schema import Holdup, Lane, Phases, Timeline

LANES = 12
NAMES_IN_A_SENTENCE = 5
# Some site is the slowest in every round. To be named, it must take this many times as long as a
# typical site, even in its quicker rounds, and so cost a share of the round that is worth saving.
SLOW_FACTOR = 1.25
SLOW_FACTOR_ON_FEW_ROUNDS = 2.0
ENOUGH_ROUNDS = 4
LEAST_SHARE_OF_ROUND = 0.1


def make_timeline(records: Sequence[RoundRecord]) -> Timeline:
    total = Phases()
    lanes: dict[str, Lane] = {}
    for record in records:
        missed = {*record.missing, *record.rejected}
        for name in missed.union(client.name for client in record.clients) - lanes.keys():
            lanes[name] = Lane(name=name)
        for name in missed:
            lanes[name].missed.append(record.round)
        for client in record.clients:
            total.computing += client.compute_seconds
            total.transferring += client.transfer_seconds
            total.waiting += client.wait_seconds
            lanes[client.name].rounds[record.round] = Phases(
                computing=client.compute_seconds,
                transferring=client.transfer_seconds,
                waiting=client.wait_seconds,
            )
    holdup, gone = find_holdup(records), _gone(records)

    def urgency(lane: Lane) -> tuple[float, int, float, str]:
        busy = sum(each.computing + each.transferring for each in lane.rounds.values())
        return -holdup.slow.get(lane.name, 0), -len(lane.missed), -busy, lane.name

    ranked = sorted(lanes.values(), key=urgency)
    return Timeline(
        rounds={record.round: record.seconds for record in records},
        total=total,
        clients=len(lanes),
        lanes=ranked[:LANES],
        holdup=holdup,
        summary=" ".join(
            [
                *_describe_pace(holdup, len(lanes) - len(gone)),
                *_describe_misses([lane for lane in ranked if lane.name not in gone], len(records)),
                *_describe_gone(gone),
            ]
        ),
    )


def find_holdup(records: Sequence[RoundRecord]) -> Holdup:
    """Return the sites that are steadily slower than the rest. Among equal sites there is none."""
    # As shares of their round, times stay comparable when H changes.
    shares: dict[str, list[float]] = defaultdict(list)
    for record in records:
        for client in record.clients:
            busy = client.compute_seconds + client.transfer_seconds
            shares[client.name].append(busy / max(record.seconds, busy, 1e-9))
    for name in _gone(records):
        shares.pop(name, None)
    if len(shares) < 2:
        return Holdup()
    usual = {name: median(own) for name, own in shares.items()}
    # Lower than the median, so that two slow sites of three are still found.
    typical = max(sorted(usual.values())[(len(usual) - 1) // 3], 1e-9)

    def is_slow(own: list[float]) -> bool:
        factor = SLOW_FACTOR if len(own) >= ENOUGH_ROUNDS else SLOW_FACTOR_ON_FEW_ROUNDS
        quick = sorted(own)[(len(own) - 1) // 4]
        return quick > max(factor * typical, typical + LEAST_SHARE_OF_ROUND)

    slow = sorted((name for name in shares if is_slow(shares[name])), key=lambda n: -usual[n])
    if not slow:
        return Holdup()
    others = max(usual[name] for name in usual.keys() - slow)
    return Holdup(
        slow={name: usual[name] / typical for name in slow},
        saving=max(usual[slow[0]] - others, 0),
    )


def _gone(records: Sequence[RoundRecord]) -> dict[str, int]:
    """Return each site that missed a round and has not been asked since, with that round."""
    missed: dict[str, int] = {}
    for record in records:
        for name in (*record.rejected, *(client.name for client in record.clients)):
            missed.pop(name, None)
        missed |= dict.fromkeys(record.missing, record.round)
    return {name: round for name, round in missed.items() if round < records[-1].round}


def _describe_pace(holdup: Holdup, sites: int) -> list[str]:
    if not holdup.slow:
        return ["No site is steadily slower than the others."] if sites > 1 else []
    names = _listing([f"{name} ({factor:.1f}×)" for name, factor in holdup.slow.items()])
    return [
        f"{names} {'takes' if len(holdup.slow) == 1 else 'take'} longer than a typical site.",
        f"At the pace of the others, rounds would be {holdup.saving:.0%} shorter.",
    ]


def _describe_misses(lanes: Sequence[Lane], rounds: int) -> list[str]:
    misses = [f"{lane.name} ({len(lane.missed)})" for lane in lanes if lane.missed]
    return [f"Rounds missed, of the last {rounds}: {_listing(misses)}."] if misses else []


def _describe_gone(gone: Mapping[str, int]) -> list[str]:
    since = [f"{name} (since round {round})" for name, round in sorted(gone.items())]
    return [f"Not taking part: {_listing(since)}."] if gone else []


def _listing(items: Sequence[str]) -> str:
    rest = len(items) - NAMES_IN_A_SENTENCE
    *most, last = [*items[:NAMES_IN_A_SENTENCE], f"{rest} more"] if rest > 0 else items
    return f"{', '.join(most)} and {last}" if most else last
