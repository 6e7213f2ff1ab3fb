"""The coordinator's side of a secure sum, without I/O. The coordinator and the simulator drive it.

A `Summation` takes three steps to a sum that is still masked. Until then it may be abandoned and
begun again with fresh keys: every upload carries a mask of the site's own, which only the fourth
and fifth steps can remove. Those are an `Unmasking`. Once it has begun, the round can end in no
other sum, since the difference between two would give the updates of the sites in only one.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from google.protobuf.message import DecodeError
from torch import Tensor

from localsgd_common.limits import MAX_EXAMPLES, MAX_MESSAGE_BYTES, MAX_REASON, MAX_SECURE_SITES
from localsgd_common.secure import scalars, shamir
from localsgd_common.secure.fixed_point import FixedPoint, fixed_point_for
from localsgd_common.secure.masks import Masks, agree, derive, digest, is_signed, pair_sign
from localsgd_common.secure.terms import (
    Terms,
    offer_statement,
    survivors_statement,
)
from localsgd_common.settings import Settings
from localsgd_protos import secure_pb2 as spb
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.guard import Limit
from localsgd_server.learning.health import BlownUpError
from localsgd_server.learning.learner import Learner
from localsgd_server.learning.summed import Sealed, Summed, stand_ins
from localsgd_server.learning.updates import Payload
from localsgd_server.run.evaluation import distrusts_counts
from localsgd_server.run.phases import Phase

# The scale was made for the whole cohort. Without this much of its weight, too few bits are used.
LEAST_WEIGHT = 0.25
_LARGEST_OFFER = MAX_MESSAGE_BYTES // (MAX_SECURE_SITES + 1)  # A cohort is one message.
_GONE = spb.Refusal(kind=spb.Refusal.LOST)


@dataclass
class Step:
    """One request to some sites, and their replies so far."""

    phase: Phase
    names: list[str]
    message: Callable[[str], spb.SumRequest]
    is_valid: Callable[[str, spb.SumReply], bool]
    needs: int = 0
    """The step waits for this many replies, however long they take."""
    ticket: int = field(default_factory=lambda: secrets.randbits(62) + 2)
    replies: dict[str, spb.SumReply] = field(default_factory=dict)
    refusals: dict[str, spb.Refusal] = field(default_factory=dict)

    def take(self, name: str, reply: spb.SumReply) -> bool:
        """Note a reply. Return whether it is one that counts."""
        if reply.HasField("refusal"):
            self.refusals[name] = reply.refusal
            reply.refusal.reason = reply.refusal.reason[:MAX_REASON]
        elif self.is_valid(name, reply):
            self.replies[name] = reply
            self.refusals.pop(name, None)
            return True
        else:
            self.refusals[name] = spb.Refusal(reason="its reply was malformed")
        return False


class AbandonedError(Exception):
    """The attempt cannot give a sum. Another may, without the sites that are `left_out`."""

    def __init__(self, left_out: dict[str, spb.Refusal]) -> None:
        self.left_out = left_out


def fixed_point_of(learner: Learner) -> FixedPoint | None:
    """Return the blocks of the open request's updates, or None if it asks for none."""
    plan, framings = learner.plan, learner.model.framings
    return fixed_point_for(framings, tuple(plan.sections)) if plan.task == plan.TRAIN else None


class Summation:
    """Call `advance` after each step, and `seal` after that of the masked uploads."""

    def __init__(
        self,
        learner: Learner,
        settings: Settings,
        reports: Mapping[str, pb.Report],
        evaluate: bool,
        sums: Sequence[str] = (),
    ) -> None:
        """`reports` are the open ones of the sites that take part."""
        self.fixed_point = fixed_point_of(learner)
        self.terms: Terms | None = None
        self._learner, self._settings = learner, settings
        self._reports, self._evaluate, self._sums = reports, evaluate, sums
        self._measures: list[list[float]] = []
        self._exponents: list[int] = []
        self._limits: Mapping[str, Sequence[Limit]] = {}
        advertise = spb.SumRequest(advertise=True)
        self.step = Step(Phase.KEYS, sorted(reports), lambda _: advertise, self._is_offer)

    def advance(self, answered: Sequence[str]) -> None:
        """Go on to the next step with the sites that have `answered`, in name order."""
        following = self._form_cohort if self.step.phase is Phase.KEYS else self._agree_on_scale
        self.step = following(answered)

    def seal(self, payloads: Mapping[str, Payload | None], total: Tensor) -> Sealed:
        """Add up the survivors' masked updates in `total`."""
        terms, names = self.terms, sorted(payloads)
        assert terms is not None
        has_wild = any(each.kind == each.WILD for each in self.step.refusals.values())
        is_light = terms.total_weight(names) < LEAST_WEIGHT * terms.total_weight(terms.names)
        if has_wild or is_light or not self._suffice(names, terms.cohort.least):
            raise self._abandon(names)
        sources = [payload for payload in payloads.values() if payload]
        for block in self.fixed_point.blocks if self.fixed_point else ():
            span, kind = block.masked.wire, f"u{block.width}"
            values = total.numpy()[span].view(kind)
            values[:] = sources[0].read(span, torch.uint8).numpy().view(kind)
            for source in sources[1:]:
                np.add(values, source.read(span, torch.uint8).numpy().view(kind), values)
        return Sealed(
            cohort=terms.cohort.SerializeToString(),
            exponents=self._exponents,
            survivors=names,
            figures=scalars.add([self.step.replies[name].figures for name in names]),
            measures=self._measures,
        )

    def _is_offer(self, name: str, reply: spb.SumReply) -> bool:
        signed, report = reply.offer, self._reports[name]
        with suppress(DecodeError):
            offer = spb.Offer.FromString(signed.offer)
            return (
                offer.name == name
                and 1 <= offer.examples <= MAX_EXAMPLES
                and offer.min_sites <= self._settings.clients
                and len(offer.channel_key) == len(offer.mask_key) == len(offer.seed_digest) == 32
                and (offer.steps, offer.step_sum) == (report.steps, report.step_sum)
                and offer.evaluation_examples == report.evaluation_examples
                and len(signed.offer) < _LARGEST_OFFER
                and is_signed(signed.identity, signed.signature, offer_statement(signed.offer))
            )
        return False

    def _form_cohort(self, names: Sequence[str]) -> Step:
        settings, signed = self._settings, [self.step.replies[name].offer for name in names]
        if not self._suffice(names, settings.least_in_sum):
            raise self._abandon(names)
        draft = Terms(spb.Cohort(offers=signed, evaluate=self._evaluate, sums=self._sums))
        offers = draft.offers
        usual = Counter(offer.context for offer in offers.values()).most_common(1)[0][0]
        if odd := [name for name in names if offers[name].context != usual]:
            reason = "its copy of the global model differs from the other sites'; restart it"
            raise AbandonedError(dict.fromkeys(odd, spb.Refusal(reason=reason)))
        if len(names) < draft.fewest:
            raise self._abandon(names)
        demanded = max(offer.min_sites for offer in offers.values())
        threshold = max(settings.quorum, len(names) // 2 + 1, demanded)
        # A metric that only some sites have can be summed if fewer of the cohort may drop out.
        held = *draft.holders().values(), *draft.vector_holders().values()
        spare = [count - draft.fewest for count in held]
        spare = [count for count in spare if count >= 0]
        least = max(threshold, settings.least_in_sum, len(names) - min(spare, default=len(names)))
        counts = [o.evaluation_examples or o.examples for o in offers.values() if o.evaluation]
        cohort = spb.Cohort(
            offers=signed,
            threshold=threshold,
            least=least,
            equal_weights=settings.weighting == "equal",
            normalise=bool(self.fixed_point) and self._learner.algorithm.normalise,
            evaluate=self._evaluate,
            sums=self._sums,
            distrust_counts=distrusts_counts(counts, settings),
        )
        self.terms, message = Terms(cohort), spb.SumRequest(share=cohort)
        size = scalars.sizes_bytes(len(self.fixed_point.parts) if self.fixed_point else 0)

        def is_sharing(_: str, reply: spb.SumReply) -> bool:
            sealed = reply.sharing.sealed
            is_whole = len(sealed) == len(names) and len(reply.sharing.sizes) == size
            return is_whole and max(map(len, sealed)) < 256

        return Step(Phase.SHARES, list(names), lambda _: message, is_sharing)

    def _agree_on_scale(self, names: Sequence[str]) -> Step:
        terms = self.terms
        assert terms is not None
        # The sizes have pairwise masks only, so they need everyone. Little is lost by a new start.
        if list(names) != terms.names:
            raise self._abandon(names)
        sharings = [self.step.replies[name].sharing for name in names]
        sizes = scalars.unpack_sizes(scalars.add([each.sizes for each in sharings]), len(names))
        if sizes is None:
            raise BlownUpError("the masks of the secure sum did not cancel, so a site is faulty")
        bounds, self._measures = sizes
        self._exponents = list(map(scalars.exponent_above, bounds))
        updates = stand_ins({name: self._reports[name] for name in names}, terms, self._measures)
        self._limits = self._learner.limits(updates, self._measures)

        def message(name: str) -> spb.SumRequest:
            sealed = [each.sealed[names.index(name)] for each in sharings]
            limits = [limit.size for limit in self._limits[name]]
            scale = spb.Scale(sealed=sealed, exponents=self._exponents, limits=limits)
            return spb.SumRequest(mask=scale)

        size = scalars.packed_bytes(terms.figure_count())
        return Step(Phase.MASKED_UPLOAD, list(names), message, lambda _, r: len(r.figures) == size)

    def _suffice(self, names: Sequence[str], least: int) -> bool:
        required = self._settings.required if self.fixed_point else ()
        return len(names) >= least and set(names).issuperset(required)

    def _abandon(self, answered: Sequence[str]) -> AbandonedError:
        step = self.step
        left_out = {n: step.refusals.get(n, _GONE) for n in step.names if n not in answered}
        # A site that others do not recognise is the one to go, and they stay.
        for name, refusal in list(left_out.items()):
            if strangers := set(refusal.strangers).intersection(step.names) - {name}:
                if left_out[name] is refusal:
                    del left_out[name]
                objection = spb.Refusal(reason=f"{name} says that {refusal.reason}")
                left_out |= dict.fromkeys(strangers, objection)
            elif refusal.kind == refusal.WILD:
                limits = self._limits.get(name, ())
                known = refusal.measure < len(limits) and limits[refusal.measure].reason
                refusal.reason = known or "wild, by its own account"
        return AbandonedError(left_out)

    def unsummed_metrics(self) -> set[str]:
        """Return the metrics that too few sites report for a sum to hide each one's value."""
        assert self.terms is not None
        withheld = self.terms.holders().keys() - set(self.terms.summed_metrics())
        return {metric for _, metric in withheld}


class Unmasking:
    """Call `advance` after the first step, and `finish` after the second."""

    def __init__(self, sealed: Sealed, waits: bool) -> None:
        """Unless it `waits` for as long as too few sites answer, it is abandoned then."""
        self.sealed = sealed
        terms = self._terms = sealed.terms()
        self._attempt = terms.attempt(sealed.exponents)
        self._needs = terms.cohort.threshold if waits else 0
        statement = survivors_statement(self._attempt, sealed.survivors)
        message = spb.SumRequest(confirm={"attempt": self._attempt, "names": sealed.survivors})

        def is_signature(name: str, reply: spb.SumReply) -> bool:
            return is_signed(terms.identities[name], reply.signature, statement)

        self.step = Step(
            Phase.CONFIRMATION, sealed.survivors, lambda _: message, is_signature, self._needs
        )

    def advance(self, answered: Sequence[str]) -> None:
        names = self.sealed.survivors
        signatures = {name: self.step.replies[name].signature for name in self._enough(answered)}
        survivors = spb.Survivors(attempt=self._attempt, names=names, signatures=signatures)
        message, sizes = (
            spb.SumRequest(unmask=survivors),
            [shamir.SHARE_BYTES] * len(self._terms.names),
        )

        def is_release(_: str, reply: spb.SumReply) -> bool:
            return list(map(len, reply.release.shares)) == sizes

        self.step = Step(Phase.UNMASKING, names, lambda _: message, is_release, self._needs)

    def finish(self, answered: Sequence[str], learner: Learner, total: Tensor) -> Summed:
        """Put the secrets together. `total` is the sum of the masked updates."""
        terms, survivors, holders = self._terms, self.sealed.survivors, self._enough(answered)
        combiner = shamir.Combiner([terms.names.index(name) for name in holders])
        by_site = zip(*(self.step.replies[name].release.shares for name in holders), strict=True)
        streams = []
        for (name, offer), shares in zip(terms.offers.items(), by_site, strict=True):
            secret = combiner.combine(shares)
            if name in survivors:
                is_right = digest("seed", secret) == offer.seed_digest
                streams.append((-1, derive(secret, self._attempt, "own mask")))
            else:  # The survivors' masks with this site have nothing to cancel against.
                key = X25519PrivateKey.from_private_bytes(secret)
                is_right = key.public_key().public_bytes_raw() == offer.mask_key
                for peer in survivors:
                    shared = agree(key, terms.offers[peer].mask_key, (name, peer))
                    streams.append(
                        (pair_sign(name, peer), derive(shared, self._attempt, "pair mask"))
                    )
            if not is_right:
                raise BlownUpError(f"the shares of {name}'s secret do not fit, so a site is faulty")
        published = learner.model.published
        return Summed(self.sealed, Masks(streams), fixed_point_of(learner), total, published)

    def _enough(self, answered: Sequence[str]) -> Sequence[str]:
        if len(answered) < (threshold := self._terms.cohort.threshold):
            raise AbandonedError({})
        return answered[:threshold]
