"""A site's whole part in a run: agree on the schema, train, keep the model and compare it."""

import contextlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from localsgd_client.connection.link import Patience
from localsgd_client.nocode.agreement import Negotiation
from localsgd_client.nocode.answers import Answers
from localsgd_client.nocode.budget import noisy_count
from localsgd_client.nocode.disclosure import disclosed
from localsgd_client.nocode.encoding import far_rows, warn_of_unknown_categories
from localsgd_client.nocode.personal import best_for_site, global_path
from localsgd_client.nocode.predictor import Predictor
from localsgd_client.nocode.site import SiteData
from localsgd_client.nocode.sums import SiteSums
from localsgd_client.nocode.training import Alone, Trainer
from localsgd_client.personal.search import Choice
from localsgd_client.privacy.terms import Privacy
from localsgd_client.run import RECONNECT_SECONDS, Run, enter
from localsgd_client.training.site import Site
from localsgd_common.errors import DataError
from localsgd_common.nocode.dictionary import Habits
from localsgd_common.nocode.schema import MIN_ROWS, ModelCard
from localsgd_common.nocode.sums import HELD_OUT, Array

_log = logging.getLogger("localsgd")


@dataclass(frozen=True)
class Gain:
    """The models' scores on this site's held-out rows, if it has any, and which it keeps."""

    rows: int
    federated: dict[str, float]
    alone: dict[str, float]
    kept: dict[str, float]
    choice: Choice


def take_part(
    site: SiteData,
    negotiation: Negotiation,
    out: Path,
    *,
    device: torch.device,
    state_dir: Path | None = None,
    privacy: Privacy | None = None,
    exact_sums: bool = False,
    no_fit: bool = False,
    watch: Callable[[Run], AbstractContextManager[None]] = lambda _: contextlib.nullcontext(),
) -> Gain:
    """Write this site's best model to `out`, and the global one beside it.

    `privacy` must name its ledger.
    """
    if site.people_note:
        _log.warning("%s", site.people_note)
    for name, reason in site.withheld.items():
        _log.warning("no value of `%s` is sent: %s", name, reason)
    if secure := negotiation.is_secure():  # The training stream must then be secure too.
        demand = negotiation.policy.model_copy(update={"secure_aggregation": True})
        negotiation = replace(negotiation, policy=demand)
    summary = disclosed(site, secure=secure, epsilon=privacy.epsilon if privacy else None)
    if privacy:
        count = noisy_count(privacy, site.training.headcount, state_dir)
        summary = summary.model_copy(update={"rows": count})
    card, recipe, unprotected = negotiation.agree(summary)
    if (card.dictionary and card.dictionary.columns) != (
        site.dictionary and site.dictionary.columns
    ):
        raise DataError("the coordinator's dictionary has changed; start this site again")
    warn_of_odd_cells(site, card)
    training, held_out = site.encode(card)
    _log.info(
        "training a %s model of `%s` on %d rows, with %d held out",
        *(card.model, card.target, len(training), len(held_out)),
    )
    if card.classes:
        event = ", and the second is the event" if card.outputs == 1 else ""
        _log.info("the sites' classes are %s%s", ", ".join(card.classes), event)
    trainer = Trainer(card, recipe, training, device, is_private=bool(privacy))
    if privacy:
        privacy = replace(privacy, clip=recipe.clip, people=site.persons(card))
    if trainer.extreme_rows:
        _log.warning(
            "%d rows lie so far from the rest that they count for less",
            trainer.extreme_rows,
        )
    sums = SiteSums(site, card, training, held_out, exact_sums)
    shares_scores = sums.may_score(HELD_OUT) and not privacy
    if len(held_out) and not (shares_scores or privacy):
        _log.warning("scores stay here: under %d people are held out, or of one class", MIN_ROWS)
    trains = not negotiation.only_evaluates()
    alone = Alone(site, card, recipe, device) if trains and len(held_out) else None
    # Under secure aggregation, the comparison leaves only a site that shows its own scores.
    beside = alone if shares_scores and (negotiation.policy.show_metrics or not secure) else None

    def appraise(round: int, is_final: bool) -> tuple[dict[str, float], dict[str, Array]]:
        own = beside.score() if is_final and beside and beside.has_kept_up(round) else {}
        metrics = {f"alone_{name}": value for name, value in own.items()}
        return metrics, sums.of(trainer.model, is_final=is_final)

    name, fewest = negotiation.endpoint.name, negotiation.fewest_sites
    answers = Answers(sums, trainer.model, name, secure=secure, fits=trains, fewest_sites=fewest)
    joining = Site(
        model=trainer.model,
        optimizers=(trainer.optimizer,),
        examples=len(training),
        evaluate=(lambda _: trainer.score(held_out)) if shares_scores else None,
        evaluation_examples=len(held_out) if shares_scores else 0,
        state_dir=state_dir,
        privacy=privacy,
        policy=negotiation.policy,
        appraise=None if privacy else appraise,
        answer=None if privacy or no_fit else answers.add,
    )
    patience = Patience(negotiation.patience, RECONNECT_SECONDS)
    with enter(joining, negotiation.endpoint, patience) as run, watch(run):
        for batch in run.batches(trainer.batches()):
            if beside:
                beside.step_beside(run.round, run.rounds)
            run.log(loss=trainer.step(batch, run.round / run.rounds))
    shared = Predictor(_own_copy(site, card), trainer.model, site.habits)
    if privacy and unprotected:
        _log.warning("the model states no ε, as it may hold this site's data without privacy")
    elif privacy:
        spent = {"epsilon": run.epsilon, "delta": privacy.delta}
        shared = replace(shared, privacy={negotiation.endpoint.name: spent})
    # That copy is for sharing, and this site's codes and units would misread another's file.
    replace(shared, habits=Habits()).save(global_path(out))
    shared.save(out)
    _log.info("wrote the global model to %s", global_path(out))
    persons = site.held_out.people.of(site.held_out.rows)
    if privacy:
        _log.info("`%s` has spent ε = %.3g of %g", privacy.data, run.epsilon, privacy.epsilon)
        kept, choice = shared, Choice(False, "a personal one would have no privacy guarantee")
    else:
        kept, choice = best_for_site(shared, training, held_out, persons)
    if choice.is_personal:
        kept.save(out)
    if not len(held_out):
        return Gain(0, {}, {}, {}, choice)
    if alone and not alone.has_kept_up(run.round):
        _log.info("training on this site's rows alone, to compare")
        alone.train_afresh(max(trainer.steps, run.round * run.local_steps))
    federated, best = (trainer.score(held_out, m.module, in_full=True) for m in (shared, kept))
    return Gain(len(held_out), federated, alone.score(in_full=True) if alone else {}, best, choice)


def warn_of_odd_cells(site: SiteData, card: ModelCard) -> None:
    source, absent = site.training.source, site.absent(card)
    warn_of_unknown_categories(source, card)
    advice = "Look for typing errors, other units, or a code that --missing should name"
    for column, far in () if source.sparse else far_rows(source, card):
        if column.name not in absent:
            own = site.originals.get(column.name, column)
            for line in own.problems(far, "lies far from the rest", advice, most=3):
                _log.warning("%s", line)


def _own_copy(site: SiteData, card: ModelCard) -> ModelCard:
    """Let the model take this site's files, even if the site came late or sent no summary."""
    absent = site.absent(card)
    features = [
        f.model_copy(update={"optional": f.optional or f.name in absent}) for f in card.features
    ]
    return card.model_copy(update={"features": tuple(features)})
