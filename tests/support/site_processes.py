"""Scripts that a test starts, and that end with it."""

import contextlib
import subprocess
import sys

from harness import free_port


def torchrun(*arguments):
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
        *arguments,
    ]


@contextlib.contextmanager
def running(arguments, **options):
    """Yield a function that waits for the script to succeed, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:

        def output():
            printed, errors = process.communicate(timeout=280)
            assert process.returncode == 0, errors
            return printed

        try:
            yield output
        finally:
            process.terminate()  # torchrun passes this on to its ranks.
