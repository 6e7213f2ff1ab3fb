"""The `localsgd` command."""

import atexit
import gc
import io
import os
import sys

from cyclopts import App

from localsgd_common.errors import Error, ProblemsError

# Each is loaded only when it runs, so the list of commands has its own copy of their summaries.
COMMANDS = {
    "demo": "Train on four client processes with non-i.i.d. digits.",
    "server": "Run the coordinator, or resume the run in its folder.",
    "hub": "Run a coordinator that takes a queue of runs.",
    "submit": "Queue a run, a sweep or an evaluation at a hub.",
    "runs": "List or follow a hub's runs.",
    "cancel": "Take a run out of a hub's queue, or stop it.",
    "invite": "Admit a client, and write the one file that it needs.",
    "revoke": "Shut a client out.",
    "client": "Join a run with a data file, without writing code.",
    "site": "Stay connected, and start this site's command for each run.",
    "approve": "Approve or decline the run that waits at this site.",
    "audit": "Show what each run asked of this site, and what left it.",
    "dictionary": "Draft a data dictionary from a sample table.",
    "peers": "Show the keys and the fingerprint that a site trusts in secure sums.",
    "status": "Show how a run or a hub is going.",
    "compare": "Set runs side by side, best first.",
    "history": "Write a run's history as CSV.",
    "dashboard": "Open the dashboard of a run or hub that has stopped.",
    "export": "Write a committed model as safetensors.",
    "rollback": "Take a stopped run back to an earlier round.",
    "predict": "Apply a no-code model to a data file.",
    "report": "Write a finished no-code study as one HTML page.",
    "simulate": "Try algorithms and values of H on one machine.",
    "talk": "Reproduce the plots of the talk on Local SGD for non-i.i.d. data.",
}


def make_app(asked: str | None) -> App:
    """Return the commands. The one `asked` for takes its help from its own docstring."""
    app = App(name="localsgd", help="Train one model across machines that cannot pool their data.")
    for order, (name, summary) in enumerate(COMMANDS.items()):
        listing = {} if name == asked else {"help": summary}
        app.command(f"localsgd.commands.{name}:{name}", name=name, sort_key=order, **listing)
    return app


def main() -> None:
    # gRPC would print a line of its own beside our message for each failed connection.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Imports make many objects and no garbage, and collecting them at exit frees nothing useful.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe or file gets an old code page, which lacks letters such as μ.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        make_app(sys.argv[1] if sys.argv[1:] else None)()
    except Error as error:
        from localsgd.wording import printable

        problems = error.problems if isinstance(error, ProblemsError) else [str(error)]
        sys.exit("\n".join(f"error: {printable(problem)}" for problem in problems))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python would complain again when it flushes the closed pipe at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        sys.exit(f"error: {error}")
