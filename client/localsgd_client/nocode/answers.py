"""A site's answers to the questions that follow training, of which only the total can be read."""

import logging
from collections.abc import Iterator
from functools import cached_property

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
from localsgd_common.nocode.sums import CELLS, Array, Derivatives, Question
from localsgd_common.secure import scalars
from localsgd_common.secure.masks import Masks, agree, derive, digest, pair_sign
from localsgd_protos import training_pb2 as pb

_CHUNK_ROWS = 1 << 13
_log = logging.getLogger("localsgd")


class Answers:
    """With under three sites a total hides too little, so the site keeps its own small counts."""

    def __init__(self, own: SiteSums, model: nn.Module, name: str, *, secure: bool) -> None:
        self._own, self._model, self._name, self._secure = own, model, name, secure
        self._card, self._persons = own.card, own.site.persons(own.card)
        self._key = X25519PrivateKey.generate()

    def add(self, text: str, report: pb.Report) -> None:
        """Put the answer to this question in `report`. A site without a key takes no part."""
        try:
            question, key = Question.from_json(text), self._key.public_key().public_bytes_raw()
            is_asked = question.keys.get(self._name) == key.hex()
            is_exposed = len(question.keys) < MIN_SECURE_SITES
            if is_asked and is_exposed and not self._can_stand_alone:
                _log.warning("this site has too few people or events for a fit among so few sites")
                return
            report.mask_key = key
            if is_asked and self._secure:
                report.sums[sums.ANSWER].values.extend(self._answer(question, is_exposed))
            elif is_asked:
                packed = scalars.pack(self._answer(question, is_exposed))
                report.masked_answer = self._masks(question, text).add_to_scalars(packed)
        except (ValueError, IndexError, OverflowError):
            raise ProtocolError("the coordinator's question for the report is malformed") from None

    def _masks(self, question: Question, text: str) -> Masks:
        binding, streams = digest("question", text.encode()), []
        for peer, key in question.keys.items():
            if peer != self._name:
                secret = agree(self._key, bytes.fromhex(key), (self._name, peer))
                streams.append((pair_sign(self._name, peer), derive(secret, binding, "answer")))
        return Masks(streams)

    def _answer(self, question: Question, is_exposed: bool) -> Array:
        if question.about == "risks":
            found = (self._own.risks(part, self._model) for part in sums.PARTS)
            return np.concatenate([np.zeros(2 * CELLS) if each is None else each for each in found])
        if question.about == "ranks":
            return np.ravel([*self._ranks(np.reshape(question.values, (2, 2, CELLS)), is_exposed)])
        kept: Mask = np.count_nonzero(self._traits[:, question.rare], axis=1) == 0
        if is_exposed:
            kept = small_counts.without_rare(self._traits, self._persons, kept)
        if question.about == "traits":
            counts = small_counts.holders(self._traits[kept], self._persons[kept])
            return np.array([headcount(self._persons[kept]), *counts], dtype=float)
        training, point = (
            self._own.training,
            np.reshape(question.values, (-1, 1 + self._card.inputs)),
        )
        if point.size != sums.coefficient_count(self._card):
            raise ValueError
        rows = training.inputs[kept], training.targets[kept], self._persons[kept]
        wants_products = question.about == "products"
        return _derivatives(point, *rows, bool(self._card.classes), wants_products).pack()

    def _ranks(self, blurred: Array, is_exposed: bool) -> Iterator[Array]:
        """Yield for each part both classes' rows, and their summed ranks in the other class."""
        for part, counts in zip(sums.PARTS, blurred, strict=True):
            examples, found = self._own.examples(part), np.zeros((2, 2))
            may_send = self._own.may_score(part) or not is_exposed
            if may_send and len(examples) and counts.sum(1).all():
                below = (counts.cumsum(1) - counts / 2) / counts.sum(1, keepdims=True)
                cells = cells_of(self._model, examples)
                for outcome, ranks in enumerate((1 - below[1], below[0])):
                    own = cells[examples.targets == outcome]
                    found[:, outcome] = len(own), ranks[own].sum()
            yield found

    @cached_property
    def _traits(self) -> Mask:
        return small_counts.traits(
            self._card, self._own.training.inputs, self._own.training.targets
        )

    @cached_property
    def _can_stand_alone(self) -> bool:
        """Whether its own matrices would hide its people, without losing all its events."""
        if not sums.has_coefficients(self._card):
            return True
        traits, persons = self._traits, self._persons
        kept = small_counts.without_rare(traits, persons, np.ones(len(persons), bool))
        events = small_counts.rarest_class(self._own.training.targets, persons)
        lacks_events = len(self._card.classes) == 2 and events < MIN_ROWS
        return headcount(persons[kept]) >= sums.fewest_people(self._card) and not lacks_events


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
