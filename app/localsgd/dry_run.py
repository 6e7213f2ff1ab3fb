"""What `localsgd client --dry-run` shows: all that a site would send, beside what stays."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from localsgd.wording import printable
from localsgd_client.nocode.site import SiteData
from localsgd_common.nocode.schema import MIN_ROWS, ColumnSummary, Moments, Summary, number_text


def print_dry_run(
    site: SiteData, sent: Summary, *, secure: bool, exact_sums: bool, fits: bool
) -> None:
    is_silent, source = sent.target is None, site.file
    summary = site.summary if is_silent else sent
    table = _table("Column", "Sent", "Stays here")

    def add(*cells: str) -> None:
        table.add_row(*(Text(printable(cell)) for cell in cells))

    def add_column(name: str, column: ColumnSummary) -> None:
        if is_silent or (site.dictionary and column.kind == "text"):
            add(name, "nothing" if is_silent else "that the file has it", "all values")
        else:
            reason = site.withheld.get(column.name)
            add(name, _sent(column), f"all values: {reason}" if reason else _stays(column))

    agreed = {column: name for name, column in site.originals.items()}
    target = site.originals.get(site.training.target.name, site.training.target)
    if summary.target:
        add_column(f"{target.name} (to predict)", summary.target)
    if images := summary.images:
        shape = " x ".join(map(str, images.shape))
        spread = _spread(images.moments) if sent is site.summary else "whether pixels are bytes"
        add("(images)", f"shape {shape}; {spread}", "the images and file names")
    described = {column.name: column for column in summary.columns}
    for own in () if summary.images else source.columns.values():
        name = agreed.get(own, "") if site.dictionary else own.name
        if name in described:
            add_column(own.name if name == own.name else f"{own.name} (as {name})", described[name])
        elif own is not target:
            add(own.name, "nothing", "the name and all values")

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(printable(f"Nothing has been sent from {source.origin}."), soft_wrap=True)
    count = "its ε, a noisy count of its people" if sent.epsilon else f"the row count {sent.rows:,}"
    console.print(f"Before training, it would send {count}, and this:\n")
    console.print(table)
    training, held_out = site.training, site.held_out
    console.print(
        f"\n{training.headcount:,} people train, with {len(training.rows):,} rows; "
        f"{held_out.headcount:,} are held out, with {len(held_out.rows):,}."
    )
    unfound = (
        "Each row counts as one person, though a rare value stays if its rows look alike. "
        "--person or --one-row-each settles that"
    )
    if not training.people.is_stated:
        console.print(printable(f"{site.people_note or unfound}."))
    later = _table("Later", "Sent")
    for row in _later(site, sent, exact_sums, fits):
        later.add_row(*row)
    console.print()
    console.print(later)
    console.print()
    if secure:
        console.print("These go only into secure sums over the sites, apart from counts of rows.")
    elif not sent.epsilon:
        console.print(
            "Updates are exact, and can show the number of events or the outcome of a person with "
            "a rare category. Secure aggregation hides which site that is; --epsilon bounds it."
        )
    if fits and not sent.epsilon:
        console.print(
            "The masked sums trust the coordinator. One that alters its questions can single out "
            "a row, even under secure aggregation. From honest totals it can tell that a rare "
            "value or pair of values occurs, and may estimate the row and outcome of a person "
            "who is left out. --no-fit keeps these sums here."
        )


def _table(*headings: str) -> Table:
    table = Table(box=box.MARKDOWN, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _later(site: SiteData, sent: Summary, exact: bool, fits: bool) -> Iterator[tuple[str, str]]:
    """Yield when, and what, for all that follows the summary."""
    yield "on joining", "its name, its device and the count above"
    if sent.epsilon:
        yield "each round", f"timings, and model updates with noise for ε = {sent.epsilon:g}"
        return
    yield "each round", "timings, model updates and its mean loss"

    few, groups = f"under {MIN_ROWS}", f"in groups of {MIN_ROWS} people or more"
    risks = "rows of each of two classes by predicted risk"
    scored = [
        (
            "each evaluation",
            "held-out scores and events found",
            f"unless a class of two has {few} people",
        ),
        ("each evaluation", f"held-out {risks}", groups),
        ("at the end", "the scores of training alone", "if it sends the other scores"),
    ]
    final = [
        ("at the end", f"training {risks}", groups),
        ("at the end", "the counts above, and excluded rows", f"the latter in steps of {MIN_ROWS}"),
    ]
    for when, what, rule in scored * (site.held_out.headcount >= MIN_ROWS) + final:
        yield when, f"{what}, {'however few people they rest on' if exact else rule}"
    if fits:
        yield (
            "at the end, masked",
            "sums of which only the total over the sites shows: each class's ranks and rows above "
            "two risks; and for a linear or logistic model, the people in each small class and "
            "category, exact gradients, and blurred sums for each pair of inputs. The last two "
            f"leave out rows with a value that {few} people share: in all, or at this site if "
            "there are under 3 sites",
        )


def _sent(column: ColumnSummary) -> str:
    parts = []
    if column.present is not None:
        whole = "whole " if column.moments and column.moments.whole else ""
        parts.append(f"about {column.present:,} {whole}numbers")
    if column.moments:
        parts.append(_spread(column.moments))
    if column.trend:
        parts.append(f"{'higher' if column.trend > 0 else 'lower'} in the second class")
    if column.values:
        parts.append("the values " + ", ".join(f'"{value}"' for value in column.values))
    return "; ".join(parts) or "the name only"


def _spread(moments: Moments) -> str:
    return f"mean {number_text(moments.mean)}, deviation {number_text(moments.deviation)}"


def _stays(column: ColumnSummary) -> str:
    if column.values:
        return f"exact counts, and values of under {MIN_ROWS} people"
    return "each person's value" if column.moments else "all values: too few people have them"
