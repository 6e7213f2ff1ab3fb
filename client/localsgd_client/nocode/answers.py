"""A site's answers to the questions that follow training, of which only the total can be read."""

import logging
import secrets
from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy.special import log_softmax
from torch import nn

from localsgd_client.nocode import small_counts
from localsgd_client.nocode.column import Indices, Mask, Numbers
from localsgd_client.nocode.encoding import Inputs
from localsgd_client.nocode.small_counts import headcount
from localsgd_client.nocode.sums import SiteSums, cells_of
from localsgd_common.errors import ProtocolError
from localsgd_common.limits import MIN_SECURE_SITES
from localsgd_common.nocode import sums
from localsgd_common.nocode.schema import MIN_ROWS
from localsgd_common.nocode.sums import CELLS, Array, Derivatives, Question, Ranking
from localsgd_common.secure import scalars
from localsgd_common.secure.masks import Masks, agree, derive, digest, pair_sign
from localsgd_protos import training_pb2 as pb

_CHUNK_ROWS = 1 << 13
_log = logging.getLogger("localsgd")


class Answers:
    """With under three sites a total hides too little, so the site keeps its own small counts.

    The masks are the pairwise ones of Bonawitz et al., without their recovery of lost sites.
    """

    def __init__(
        self,
        own: SiteSums,
        model: nn.Module,
        name: str,
        *,
        secure: bool,
        fits: bool = True,
        fewest_sites: int = 1,
    ) -> None:
        """Unless it `fits`, the site answers only what scores the model."""
        self._own, self._model, self._name, self._secure = own, model, name, secure
        self._fits, self._fewest_sites = fits, fewest_sites
        self._card, self._persons = own.card, own.site.persons(own.card)
        self._key, self._seed = X25519PrivateKey.generate(), secrets.randbits(128)
        self._pool: set[str] | None = None
        """The sites among which it has let its small counts go into a total."""
        self._rare: list[int] | None = None
        # A question that comes again has the same masks, and so must get the same answer.
        self._answer_to = lru_cache(1)(lambda text: self._answer(Question.from_json(text)))

    def add(self, text: str, report: pb.Report) -> None:
        """Put the answer to this question in `report`. A site without a key takes no part."""
        try:
            question, key = Question.from_json(text), self._key.public_key().public_bytes_raw()
            is_asked = question.keys.get(self._name) == key.hex()
            if is_asked and (objection := self._objection(question)):
                _log.warning("this site stays out of the report's totals: %s", objection)
                return
            report.mask_key = key
            if is_asked and self._secure:
                report.sums[sums.ANSWER].values.extend(self._answer_to(text))
            elif is_asked:
                packed = scalars.pack(self._answer_to(text))
                report.masked_answer = self._masks(question, text).add_to_scalars(packed)
        except (ValueError, IndexError, OverflowError):
            raise ProtocolError("the coordinator's question for the report is malformed") from None

    def _objection(self, question: Question) -> str | None:
        """Say why the question gets no answer. If it gets one, later ones must agree with it."""
        sites, is_exposed = set(question.keys), len(question.keys) < MIN_SECURE_SITES
        if len(sites) < self._fewest_sites:
            return f"its policy demands {self._fewest_sites} sites in each"
        if self._pool not in (None, sites):
            return "the sites have changed, and two totals would differ by one site's sums"
        if is_exposed and self._fits and not self._can_stand_alone:
            return "it has too few people or events for a fit among so few sites"
        if question.about in ("traits", "derivatives", "products") and not self._fits:
            return "the run only evaluates, and this question is for a fit"
        if question.about in ("derivatives", "products"):
            if self._rare not in (None, question.rare):
                return "the rows have changed, and two totals would differ by a few people's"
            self._rare = question.rare
        if not is_exposed and question.about != "risks":
            self._pool = sites
        return None

    def _masks(self, question: Question, text: str) -> Masks:
        binding, streams = digest("question", text.encode()), []
        for peer, key in question.keys.items():
            if peer != self._name:
                secret = agree(self._key, bytes.fromhex(key), (self._name, peer))
                streams.append((pair_sign(self._name, peer), derive(secret, binding, "answer")))
        return Masks(streams)

    def _answer(self, question: Question) -> Array:
        is_exposed = len(question.keys) < MIN_SECURE_SITES
        if question.about == "risks":
            found = (self._own.risks(part, self._model) for part in sums.PARTS)
            return np.concatenate([np.zeros(2 * CELLS) if each is None else each for each in found])
        if question.about == "ranks":
            return np.ravel([*self._ranks(np.reshape(question.values, (2, 2, CELLS)), is_exposed)])
        # No list of rare traits can take away the rows that are common even here.
        kept = self._common | (not is_exposed) & ~self._traits[:, question.rare].any(1)
        if question.about == "traits":
            counts = small_counts.holders(self._traits[kept], self._persons[kept])
            enough = np.full(len(counts), MIN_ROWS)
            enough[: len(self._card.classes)] = max(MIN_ROWS, 1 + self._card.inputs)
            return np.array(
                [headcount(self._persons[kept]), *small_counts.veiled(counts, enough)], float
            )
        training, point = self._own.training, np.array(question.values)
        if point.size != sums.coefficient_count(self._card):
            raise ValueError
        rows = training.inputs[kept], training.targets[kept], self._persons[kept]
        point, wants_products = (
            point.reshape(-1, 1 + self._card.inputs),
            question.about == "products",
        )
        exact = _derivatives(point, *rows, bool(self._card.classes), wants_products)
        hessian = small_counts.blurred_matrix(exact.hessian, self._seed)
        products = exact.products
        if products is not None:
            products = small_counts.blurred_matrix(products, self._seed)
        return exact._replace(hessian=hessian, products=products).pack()

    def _ranks(self, blurred: Array, is_exposed: bool) -> Iterator[Array]:
        """Yield each part's `Ranking`."""
        for part, counts in zip(sums.PARTS, blurred, strict=True):
            examples = self._own.examples(part)
            may_send = self._own.may_score(part) or not is_exposed
            if not (may_send and len(examples) and counts.sum(1).all()):
                yield np.zeros(Ranking.LENGTH)
                continue
            cells = cells_of(self._model, examples)
            by_class = [cells[examples.targets == each] for each in (0, 1)]
            own: Array = np.array([np.bincount(each, None, CELLS) for each in by_class], float)
            flagged = np.array([own[:, cell:].sum(1) for cell in sums.thresholds(counts)])
            missed = 0.0
            if (risks := self._own.risks(part, self._model)) is not None:
                sent = risks.reshape(2, CELLS)
                estimate = sums.ranked_auc(own.sum(1), sums.ranks_among(own, sent), sent)
                missed = self._own.pairs_beyond(estimate, part, self._model)
            yield Ranking(own.sum(1), sums.ranks_among(own, counts), flagged, missed).pack()

    @cached_property
    def _traits(self) -> Mask:
        training = self._own.training
        return small_counts.traits(self._card, training.inputs, training.targets)

    @cached_property
    def _common(self) -> Mask:
        return small_counts.without_rare(self._traits, self._persons)

    @cached_property
    def _can_stand_alone(self) -> bool:
        """Whether its own matrices would hide its people, without losing all its events."""
        if not sums.has_coefficients(self._card):
            return True
        events = small_counts.rarest_class(self._own.training.targets, self._persons)
        lacks_events = len(self._card.classes) == 2 and events < MIN_ROWS
        people = headcount(self._persons[self._common])
        return people >= sums.fewest_people(self._card) and not lacks_events


def _derivatives(
    point: Array,
    inputs: Inputs,
    targets: Numbers,
    persons: Indices,
    has_classes: bool,
    wants_products: bool,
) -> Derivatives:
    """`point` has a line of coefficients for each class but the first, intercept first."""
    size, side, loss = point.size, point.shape[1], 0.0
    gradient, hessian, products = np.zeros(size), np.zeros((size, size)), np.zeros((size, size))
    order = persons.argsort(kind="stable")
    cuts = np.unique(np.searchsorted(persons[order], persons[order][::_CHUNK_ROWS]))
    for rows in filter(len, np.split(order, cuts[1:])):  # No person is in two chunks.
        design = np.column_stack([np.ones(len(rows)), inputs[rows]])
        outputs = design @ point.T
        if has_classes:
            logs = log_softmax(np.pad(outputs, ((0, 0), (1, 0))), axis=1)
            is_class = targets[rows, None] == np.arange(len(point) + 1)
            shares = np.exp(logs[:, 1:])
            errors, loss = shares - is_class[:, 1:], loss - 2 * logs[is_class].sum()
            for first, second in zip(*np.triu_indices(len(point)), strict=True):
                weights = shares[:, first] * ((first == second) - shares[:, second])
                block = np.s_[first * side :, second * side :]
                hessian[block][:side, :side] += (design.T * weights) @ design
        else:
            errors = outputs - targets[rows, None]
            loss += np.square(errors).sum()
            hessian += design.T @ design
        gradient += (errors.T @ design).ravel()
        if wants_products:
            by_row = (errors[:, :, None] * design[:, None]).reshape(len(rows), size)
            by_person = np.add.reduceat(by_row, np.unique(persons[rows], return_index=True)[1])
            products += by_person.T @ by_person
    counts = len(persons), headcount(persons)
    return Derivatives(*counts, loss, gradient, hessian, products if wants_products else None)
