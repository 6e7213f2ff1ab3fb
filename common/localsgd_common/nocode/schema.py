"""What the sites of a no-code run tell the coordinator, and the schema that they agree on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

SERVICE = "localsgd.schema.v1.Schema"
CARD_DOCUMENT = "model_card"
CARD_METADATA_KEY = "localsgd.model_card"

MIN_ROWS = 5
"""A value leaves a site only if at least this many of its people share it."""
MAX_COLUMNS = 20_000
MAX_VALUES = 1_000
"""Categories of one column, or classes."""
MAX_TEXT = 200
"""Characters in a column name or a category."""
MAX_INPUTS = 200_000
"""Numbers in one encoded row or image."""

Task = Literal["classification", "regression"]
ModelName = Literal["linear", "logistic", "mlp", "cnn"]
Censoring = Literal["limit", "half"]
"""What `<5` counts as: 5, or 2.5. `>90` is 90 under both."""
Text = Annotated[str, Field(max_length=MAX_TEXT)]
Values = Annotated[tuple[Text, ...], Field(max_length=MAX_VALUES)]
Bounded = Annotated[float, Field(ge=-1e100, le=1e100)]
Count = Annotated[int, Field(ge=0, le=10**12)]
Side = Annotated[int, Field(ge=1, le=MAX_INPUTS)]
Shape = tuple[Side, Side, Side]
"""Channels, height and width."""

_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,15}(\.\d*|,\d{1,2})?|\.\d+)(e[+-]?\d{1,2})?", re.ASCII)
_CODE = re.compile(r"0\d[\d.]*|\d+\.[1-9]0")  # 038.9 and 714.30 are not 38.9 and 714.3.


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\0", "")


def column_key(name: str) -> str:
    """Return what spellings of one column name share: `Body Mass` is `body_mass`."""
    return re.sub(r"[\s_.\"-]+", "_", _fold(name)).strip("_")


def value_key(value: str) -> str:
    """Return what spellings of one category share: ` Yes.` is `yes`, and `+1.0` is `1`."""
    text = " ".join(_fold(value).split()).strip('"')
    if _PLAIN_NUMBER.fullmatch(text) and not _CODE.fullmatch(text):
        return number_text(float(text.replace(",", ".")))
    return text.removesuffix(".")


def number_text(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")  # Adding zero turns -0.0 into 0.0.


def listed(items: Sequence[str], separator: str = ", ", most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


class Document(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Moments(Document):
    """Rounded statistics of a site's numbers, without the smallest and largest of them."""

    mean: Bounded
    deviation: Annotated[float, Field(ge=0, le=1e100)]
    whole: bool


class ColumnSummary(Document):
    name: Text
    kind: Literal["number", "text", "withheld", "empty"]
    present: Count | None = None
    """Rows that have a number here, roughly: the others are counted in steps of five people."""
    moments: Moments | None = None
    values: Values | None = None
    """Common categories or classes, in alphabetical order and without counts."""
    trend: Literal[-1, 1] | None = None
    """Whether the numbers are clearly lower or higher in the second of the target's two classes."""


class ImageSummary(Document):
    shape: Shape
    resizable: bool
    moments: Moments


class Summary(Document):
    """All that a site sends about its data. Without a target, it sends nothing else either."""

    version: Literal[1] = 1
    rows: Count = 0
    target: ColumnSummary | None = None
    columns: Annotated[tuple[ColumnSummary, ...], Field(max_length=MAX_COLUMNS)] = ()
    sparse: bool = False
    """Whether a column that the file does not mention holds zeros, as in LIBSVM."""
    images: ImageSummary | None = None
    epsilon: Annotated[float, Field(ge=0.01)] | None = None
    """The site's privacy budget. With one, `rows` is a noisy count of its people."""

    @property
    def silent(self) -> bool:
        """Whether it gives only the site's weight, and leaves the rest to the dictionary."""
        return self.target is None and self.rows > 0


def _require_distinct(texts: Iterable[str], key: Callable[[str], str]) -> None:
    for text, count in Counter(map(key, texts)).items():
        if count > 1:
            raise ValueError(f"{text!r} is given twice")


def _as_table(codes: Any) -> Any:
    """Take a list of codes too, and one spelling in place of a list of them."""
    if isinstance(codes, list):
        return dict.fromkeys(codes, ())
    if isinstance(codes, dict):
        return {k: v if isinstance(v, list | tuple) else [v] for k, v in codes.items()}
    return codes


def _with_one_meaning(codes: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    _require_distinct(codes, value_key)
    _require_distinct((key for own in codes.values() for key in set(map(value_key, own))), str)
    return codes


Codes = Annotated[
    dict[Text, Values],
    Field(max_length=MAX_VALUES),
    BeforeValidator(_as_table),
    AfterValidator(_with_one_meaning),
]
"""Each category, with the ways in which files write it."""


class Entry(Document):
    """One column of a data dictionary."""

    type: Literal["number", "category"]
    unit: Text = ""
    range: tuple[Bounded, Bounded] | None = None
    codes: Codes = {}
    names: Values = ()
    """Other headings that mean this column."""
    missing: Values = ()
    censored: Censoring | None = None

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.type == "category" and (self.range or not self.codes):
            raise ValueError("a category needs `codes`, and has no `range`")
        if self.type == "number" and (self.codes or not self.range):
            raise ValueError("a number needs a `range`, and has no `codes`")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("a `range` goes from the lowest to the highest")
        meanings = [*({code, *others} for code, others in self.codes.items()), self.missing]
        _require_distinct((key for own in meanings for key in set(map(value_key, own))), str)
        return self


class Dictionary(Document):
    """What the columns of a study are, said before any site's data is seen."""

    version: Literal[1]
    target: Text
    summaries: bool = True
    """Whether sites describe their numbers. If not, the ranges give the scaling."""
    columns: Annotated[dict[Text, Entry], Field(min_length=2, max_length=MAX_COLUMNS)]

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.target not in self.columns:
            raise ValueError(f"the target `{self.target}` is not among the columns")
        if len(self.columns[self.target].codes) == 1:
            raise ValueError(f"the target `{self.target}` needs two `codes` or more")
        headings = ({name, *entry.names} for name, entry in self.columns.items())
        _require_distinct((key for own in headings for key in set(map(column_key, own))), str)
        return self


class Scaling(Document):
    """A number x enters or leaves the model as (x - mean) / scale."""

    mean: float
    scale: Annotated[float, Field(gt=0)]


class Feature(Document):
    """One input column: a scaled number, or a category with one input for each value."""

    name: Text
    scaling: Scaling | None = None
    flag_missing: bool = False
    """Whether a second input says that the number was missing."""
    categories: Values = ()
    optional: bool = False
    """Whether a site trained without this column, so that a file may lack it."""

    @property
    def width(self) -> int:
        return 1 + self.flag_missing if self.scaling else len(self.categories)


class ImageInput(Document):
    shape: Shape
    scaling: Scaling


class ModelCard(Document):
    """The agreed schema. With the weights, it is all that prediction needs."""

    version: Literal[1, 2] = 2
    model: ModelName
    target: Text
    classes: Values = ()
    target_scaling: Scaling | None = None
    features: tuple[Feature, ...] = ()
    images: ImageInput | None = None
    rows: Annotated[int, Field(ge=1)]
    """Training rows at the sites that agreed on it."""
    row_norm: Annotated[float, Field(gt=0)]
    """The largest of those sites' mean squared length of an encoded row, which limits the step."""
    dictionary: Dictionary | None = None
    noise: Annotated[float, Field(gt=0)] | None = None
    """If sites have privacy budgets: the `privacy_noise` of their mean gradient."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if bool(self.features) == bool(self.images) or (self.model == "cnn" and self.features):
            raise ValueError("its inputs do not suit its model")
        if bool(self.classes) == bool(self.target_scaling):
            raise ValueError("it needs either classes or a target scaling")
        return self

    @property
    def task(self) -> Task:
        return "classification" if self.classes else "regression"

    @property
    def inputs(self) -> int:
        if self.images:
            channels, height, width = self.images.shape
            return channels * height * width
        return sum(feature.width for feature in self.features)

    @property
    def outputs(self) -> int:
        """Two classes share one logit."""
        return len(self.classes) if len(self.classes) > 2 else 1


class Recipe(Document):
    """How every site steps."""

    learning_rate: float
    momentum: float
    l2: float
    batch_size: int | Literal["full"]
    seed: int
    fixed_rate: bool
    """Whether the rate was set by hand. If so it stays constant."""
    fixed_l2: bool
    """Whether the penalty was set by hand. If not, it is inverse to the number of rows."""
    clip: Annotated[float, Field(gt=0)] = 1
    """The length to which a site with a privacy budget cuts each person's gradient."""
