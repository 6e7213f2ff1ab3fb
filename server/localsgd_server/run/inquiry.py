"""Puts the report's `questions` to a no-code run's sites, and adds up their masked answers.

An answer is hidden by a mask for each other site, or goes through the run's secure sum. Either
way it opens only with those of all the others. Once one total is open the sites never change,
since two totals would then differ by one site's answer.
"""

import secrets
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from localsgd_common.nocode import sums
from localsgd_common.nocode.schema import ModelCard
from localsgd_common.nocode.sums import Array, Question, Totals
from localsgd_common.secure import scalars
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.summed import Summed
from localsgd_server.run.questions import Questions, questions

_MOST_BEGINNINGS = 4


class Inquiry:
    """The questions about one global model. It begins again if a site has restarted."""

    def __init__(self, card: ModelCard, totals: Totals) -> None:
        self.totals = totals
        self._card = card
        self._keys: dict[str, str] = {}
        self._questions: Questions | None = None
        self._beginnings = 0
        self._pose(Question(about="keys"))

    @property
    def question(self) -> str:
        """The open one, as it travels. Empty once all are done."""
        return "" if self.totals.is_complete else self._question.to_json()

    def take(self, reports: Mapping[str, pb.Report], summed: Summed | None) -> None:
        try:
            if self._questions and (total := self._total(reports, summed)) is not None:
                self.totals.asked = sorted(self._keys)
                self._pose(self._questions.send(total))
            else:
                self._begin({n: r.mask_key.hex() for n, r in sorted(reports.items()) if r.mask_key})
        except (StopIteration, ValueError):  # The latter if the answers make no sense.
            self.totals.is_complete = True

    def _begin(self, keys: dict[str, str]) -> None:
        names = self.totals.asked or list(keys)
        self._beginnings += 1
        if not names or not keys.keys() >= set(names) or self._beginnings > _MOST_BEGINNINGS:
            self.totals.is_complete = True
            return
        self._keys = {name: keys[name] for name in names}
        self._questions = questions(self._card, names, self.totals)
        self._pose(next(self._questions))

    def _pose(self, question: Question) -> None:
        self._question = replace(question, keys=self._keys, nonce=secrets.token_hex(16))

    def _total(self, reports: Mapping[str, pb.Report], summed: Summed | None) -> Array | None:
        """Return the total of the answers, if every site has given one."""
        if summed:
            vector = summed.vectors.get(sums.ANSWER)
            values = vector.values if vector and set(vector.sites) == self._keys.keys() else []
        else:
            masked = [reports.get(name, pb.Report()).masked_answer for name in self._keys]
            is_whole = len(set(map(len, masked))) == 1
            values = scalars.unpack(scalars.add(masked), len(masked)) if is_whole else []
        return np.array(values) if values and max(map(abs, values)) < scalars.LARGEST else None
