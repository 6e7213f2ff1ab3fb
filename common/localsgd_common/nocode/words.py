"""Words for the two sides of what tables most often record."""

import re

from localsgd_common.nocode.schema import value_key

AGE = re.compile(r"(.*_)?(age|alter|âge|edad|età|eta|idade|leeftijd|ålder|alder|wiek)(_.*)?")
"""The keys of columns that hold ages."""
YES, NO, MALE, FEMALE, DEAD, ALIVE = SYNONYMS = [
    frozenset(words.split())
    for words in (
        "yes y true t 1 positive pos + present ja j oui si sí sim",
        "no n false f 0 negative neg - absent nein nee non não",
        "male m man men männlich homme h hombre masculino",
        "female f woman women w weiblich femme mujer femenino",
        "dead died death deceased expired",
        "alive living survived survivor",
    )
]
OPPOSITES = (YES, NO), (MALE, FEMALE), (DEAD, ALIVE)
_EVENTS = YES | DEAD | {"case", "event", "abnormal"}
_NON_EVENTS = NO | ALIVE | {"control", "censored", "none", "healthy", "normal"}


def event_last(classes: tuple[str, ...]) -> tuple[str, ...]:
    """Of two classes the second is the event, so `died` has to follow `survived`."""
    if len(classes) != 2:
        return classes
    first, second = map(value_key, classes)
    # A single letter or digit may stand for anything, unless the other one bears it out.
    signs = sum(
        1 + (len(word) > 1)
        for word, side in ((first, _EVENTS), (second, _NON_EVENTS))
        if word in side
    )
    return classes[::-1] if signs > 1 else classes
