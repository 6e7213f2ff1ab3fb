import contextlib
import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from localsgd.file_options import FileOptions, Repeated, Switch, split_names
from localsgd_client.oversight.log import noting_refusals
from localsgd_common.errors import DataError, NetworkError, SettingsError, StorageError

if TYPE_CHECKING:
    from localsgd_client.nocode.participation import Gain
    from localsgd_client.run import Run

DRY_RUN_SECONDS = 3.0
DELTA = 1e-7
"""Well below one in a site's people, for up to a million. It must not depend on their number."""


@noting_refusals()
def client(
    coordinator: str | None = None,
    /,
    *,
    data: Path,
    labels: Path | None = None,
    test: Path | None = None,
    test_labels: Path | None = None,
    holdout: float = 0.2,
    target: str | None = None,
    mapping: Path | None = None,
    dictionary: Path | None = None,
    ignore: Repeated = (),
    include: Repeated = (),
    categorical: Repeated = (),
    person: Repeated = (),
    one_row_each: Switch = False,
    policy: Path | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    ledger: str | None = None,
    exact_sums: Switch = False,
    no_fit: Switch = False,
    dry_run: Switch = False,
    json: Switch = False,
    out: Path | None = None,
    device: str = "auto",
    name: str | None = None,
    insecure: Switch = False,
    state_dir: Path | None = None,
    connect_timeout: float = 60.0,
    json_logs: Switch = False,
    files: FileOptions | None = None,
) -> None:
    """Train the coordinator's built-in model on this site's own file, without code.

    Parameters
    ----------
    coordinator
        This site's invite file, or HOST:PORT with --name and --insecure.
    data
        CSV, TSV, Parquet, xlsx, Stata, SPSS, SAS, LIBSVM, NumPy, IDX, or folders of images.
    labels
        The labels of a NumPy or IDX array, if they are in a second file.
    test
        Score on this file, and train on all of --data.
    test_labels
        The labels of --test, if they are in a second file.
    holdout
        The share of people to score on and not train on, without --test.
    target
        This site's name for the column to predict. Default: the coordinator's.
    mapping
        A TOML file that maps this site's columns, codes and units to the run's data dictionary.
    dictionary
        With --dry-run, check the data against this dictionary, without a coordinator.
    ignore
        Columns to leave out. Not even their names are sent.
    include
        Columns to use although they look like identifiers or dates.
    categorical
        Columns whose values are categories, although they look like numbers or free text.
    person
        The column, or columns, that tell people apart. Default: judged from the table.
    one_row_each
        No person has two rows, whatever the table looks like.
    policy
        A TOML file with what this site demands of the run, such as secure aggregation.
    epsilon
        Train with differential privacy. This is each person's budget, over all runs on this data.
        A table then needs --person or --one-row-each.
    delta
        With --epsilon, the chance that the guarantee fails. Default: 1e-7.
    ledger
        With --epsilon, a name under which a new file's spending is kept. Default: the site's.
    exact_sums
        Send scores and counts by risk as they are, even where they rest on under 5 people.
    no_fit
        Train, but stay out of the totals that give the report's coefficients and pooled scores.
    dry_run
        Show what would be sent and what stays, and stop. With --target, it needs no coordinator.
    json
        With --dry-run, print the summary exactly as it is sent.
    out
        Where to write this site's best model, global or personal. Default: NAME.safetensors, in
        --state-dir or here. The global one also goes to NAME.global.safetensors beside it.
        Under `localsgd site`, both go into a folder that is named by the run's id.
    device
        A torch device, such as cpu, cuda:1 or mps. `auto` takes CUDA if there is one.
    name
        This site's name, without an invite.
    insecure
        Connect in plaintext, without an invite.
    state_dir
        Keep the optimizer's and the algorithm's state here, to carry on after a restart.
    connect_timeout
        Seconds to wait for a coordinator that cannot be reached.
    json_logs
        Log one JSON object a line.
    """
    from localsgd.dry_run import print_dry_run
    from localsgd.terminal import configure_logging, watch_client
    from localsgd_client.connection.endpoint import Endpoint
    from localsgd_client.nocode.agreement import Negotiation, summary_text
    from localsgd_client.nocode.budget import ledger_of, require_stated_people, secret_seed
    from localsgd_client.nocode.consent import require_consent
    from localsgd_client.nocode.disclosure import disclosed
    from localsgd_client.nocode.site import MissingTargetError, SecretShare, prepare_site
    from localsgd_client.nocode.summary import ColumnChoices
    from localsgd_client.policy import Policy
    from localsgd_client.privacy.terms import Privacy
    from localsgd_common.nocode.dictionary import SiteMapping, read_toml
    from localsgd_common.nocode.schema import Dictionary, Summary

    configure_logging(json_logs)
    if threading.current_thread() is threading.main_thread():
        # Unwind as Ctrl-C does, so that the coordinator hears that this site has left.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if not 0 <= holdout < 1:
        raise SettingsError(f"--holdout is a share of the people, such as 0.2, not {holdout:g}")
    if not coordinator and not dry_run:
        raise SettingsError("name this site's invite file: localsgd client FILE --data PATH")
    if json and not dry_run:
        raise SettingsError("--json goes with --dry-run; for logs as JSON, use --json-logs")
    if dictionary and not dry_run:
        raise SettingsError("--dictionary goes with --dry-run; a run's is the coordinator's")
    if person and one_row_each:
        raise SettingsError("give either --person or --one-row-each")
    endpoint = Endpoint.parse(coordinator, name, insecure) if coordinator else None
    turn = endpoint.turn if endpoint else None
    rules = turn.bind(Policy.of(policy)) if turn else Policy.of(policy)
    epsilon = rules.max_epsilon if epsilon is None else epsilon
    if epsilon is None and (delta is not None or ledger is not None):
        raise SettingsError("--delta and --ledger go with --epsilon")
    if exact_sums and epsilon is not None:
        raise SettingsError("a site with --epsilon sends no sums, so leave out --exact-sums")
    privacy = None
    if epsilon is not None:
        privacy = Privacy(epsilon, DELTA if delta is None else delta, data=ledger).within(rules)
        epsilon = privacy.epsilon
    secure = rules.demands_secure_sums
    no_fit |= (rules.min_local_steps or 1) > 1  # A gradient is an update of one step.
    patience = DRY_RUN_SECONDS if dry_run else connect_timeout
    negotiation = Negotiation(endpoint, patience, rules) if endpoint else None
    if turn:  # Each run has a folder of its own, so that none overwrites another's model.
        out = turn.output(out)
    lasting = state_dir or (turn.state_dir if turn else None)

    files = files or FileOptions()
    source = files.read(data, labels)
    test_source = files.read(test, test_labels) if test else None
    agreed = read_toml(Dictionary, dictionary) if dictionary else None
    asked = None
    if negotiation and not agreed:
        try:
            agreed, asked = negotiation.dictionary(), negotiation.target()
            secure = negotiation.is_secure()
        except NetworkError as error:
            if not dry_run:
                raise
            if not target and source.labels is None:
                advice = "A dry run with --target or --dictionary needs none"
                raise NetworkError(f"{error}. {advice}") from None
            print(f"{error}, so this assumes a run without a dictionary", file=sys.stderr)
    own = read_toml(SiteMapping, mapping) if mapping else None
    choices = ColumnChoices(
        ignore=split_names(ignore),
        include=split_names(include),
        categorical=split_names(categorical),
        person=split_names(person),
        one_row_each=one_row_each,
    )
    share = SecretShare(holdout, secret_seed(lasting)) if privacy else holdout
    try:
        site = prepare_site(source, test_source, target or asked, share, choices, agreed, own)
    except MissingTargetError as error:
        if not negotiation or dry_run:
            raise
        # The operator should learn why this site does not come. An empty summary says only that.
        with contextlib.suppress(DataError, NetworkError):
            Negotiation(negotiation.endpoint, 0).agree(Summary())
        raise DataError(f"{negotiation.endpoint.name}: {error}") from None
    require_consent(site, choices, target, asked, turn)
    sent = disclosed(site, secure=secure, epsilon=epsilon)
    if privacy:
        require_stated_people(site, choices)
    if json:
        print(summary_text(sent))
        return
    if dry_run or not (negotiation and coordinator):
        print_dry_run(site, sent, secure=secure, exact_sums=exact_sums, fits=not no_fit)
        return

    from localsgd_client.nocode.participation import take_part
    from localsgd_client.nocode.personal import global_path
    from localsgd_client.nocode.training import choose_device

    out = out or (state_dir or Path()) / f"{negotiation.endpoint.name}.safetensors"
    inputs = [data, test, labels, test_labels, mapping, policy, Path(coordinator)]
    _check_output(out, inputs)
    _check_output(global_path(out), inputs)
    if privacy:
        ledger, settle_ledger = ledger_of(data, ledger, negotiation.endpoint.name, lasting)
        privacy = replace(privacy, data=ledger)

    def watch(run: "Run") -> contextlib.AbstractContextManager[None]:
        if privacy:
            settle_ledger()
        return watch_client(run)

    gain = take_part(
        site,
        negotiation,
        out,
        device=choose_device(device),
        state_dir=state_dir,
        privacy=privacy,
        exact_sums=exact_sums,
        no_fit=no_fit,
        watch=watch,
    )
    if gain.rows:
        _print_gain(gain)
    print(gain.choice)
    if gain.choice.is_personal:
        print(f"It is for this site alone. The global model is in {global_path(out)}.")
    kept = "personal" if gain.choice.is_personal else "global"
    print(f"The {kept} model is in {out}. To use it: localsgd predict {out} DATA")


def _check_output(out: Path, inputs: list[Path | None]) -> None:
    """Fail now rather than after hours of training."""
    if out.resolve() in (path.resolve() for path in inputs if path):
        raise SettingsError(f"--out would overwrite {out}, which is an input")
    with contextlib.suppress(OSError):
        out.parent.mkdir(parents=True, exist_ok=True)
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise StorageError(f"cannot write the model to {out}; name another file with --out")


def _print_gain(gain: "Gain") -> None:
    def show(metric: str, value: float) -> str:
        return f"{value:>12{'.1%' if metric in ('accuracy', 'sensitivity') else '.4g'}}"

    print(f"On this site's {gain.rows:,} held-out rows:")
    columns = {"federated": gain.federated} | ({"alone": gain.alone} if gain.alone else {})
    if gain.choice.is_personal:
        columns["personal"] = gain.kept
    print(f"{'':11}" + "".join(f"{title:>12}" for title in columns))
    for metric in gain.federated:
        print(f"{metric:11}" + "".join(show(metric, each[metric]) for each in columns.values()))
