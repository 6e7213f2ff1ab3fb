"""What a no-code run is about, from its settings and from any card that its sites have agreed."""

from pydantic import ValidationError

from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.nocode.dictionary import needs_dictionary, read_toml, settings_under
from localsgd_common.nocode.merge import IMPLIED_TASK, fixed_task
from localsgd_common.nocode.schema import CARD_DOCUMENT, Dictionary, ModelCard, column_key
from localsgd_common.settings import Settings
from localsgd_common.wire import study_terms
from localsgd_server.storage.history import History


class Study:
    def __init__(self, settings: Settings, history: History) -> None:
        self.card = _stored_card(history, settings)
        self.dictionary = _dictionary(settings, self.card)
        settings = self.settings = settings_under(self.dictionary, settings)
        if settings.secure_aggregation and settings.target and not self.dictionary:
            raise needs_dictionary("secure aggregation")
        task = fixed_task(settings)
        if IMPLIED_TASK.get(settings.model, task) != task:
            raise SettingsError("`logistic` is for classification, and `linear` for regression")
        self.dictionary_json = self.dictionary.model_dump_json() if self.dictionary else ""
        self.terms = study_terms(settings.target or "", self.dictionary_json)
        """What the run's Welcome says of it."""


def _stored_card(history: History, settings: Settings) -> ModelCard | None:
    stored = history.document(CARD_DOCUMENT)
    if stored is None:
        return None
    try:
        card = ModelCard.model_validate_json(stored)
    except ValidationError:
        raise StorageError("this run's schema is damaged, or from a newer localsgd") from None
    for setting in ("target", "model", "task"):
        now, agreed = getattr(settings, setting), getattr(card, setting)
        if now and column_key(now) != column_key(agreed):
            raise SettingsError(f"`{setting}` is `{agreed}` in this run and cannot become `{now}`")
    return card


def _dictionary(settings: Settings, card: ModelCard | None) -> Dictionary | None:
    """Once sites have agreed, the card holds it. The file may then go, but not change."""
    path = settings.dictionary
    if card is None:
        return read_toml(Dictionary, path) if path else None
    if path and path.is_file() and read_toml(Dictionary, path) != card.dictionary:
        raise SettingsError(
            f"{path} has changed since this run began; undo that, move the file away to carry on "
            "with the run's own copy, or use a new folder"
        )
    return card.dictionary
