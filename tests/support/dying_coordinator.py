"""A coordinator process that kills itself at each of its writes in turn."""

import os
import signal

from forked import coordinator
from localsgd_common import files
from localsgd_server.storage import checkpoints
from localsgd_server.storage.history import History


def coordinator_that_dies(directory, settings, lives):
    """Be killed at one write to the folder: the first in the first life, then the next, and so on.

    A checkpoint's flush counts twice, and the first time the file is left half written.
    """

    def dying(function, describe, before=lambda *_: None):
        def call(*arguments):
            if (point := describe(*arguments)) and point not in lives.read_text().splitlines():
                before(*arguments)
                with lives.open("a") as file:
                    print(point, file=file)
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call

    def file_of(descriptor):
        return os.readlink(f"/proc/self/fd/{descriptor}").rpartition("/")[2]  # noqa: PTH115

    def tear(descriptor):
        os.pwrite(descriptor, b"torn", os.fstat(descriptor).st_size // 2)

    flush = dying(checkpoints.flush_file, lambda fd: f"flush {file_of(fd)}")
    checkpoints.flush_file = dying(flush, lambda fd: f"tear {file_of(fd)}", tear)
    files.flush_file = dying(files.flush_file, lambda fd: "model" in file_of(fd) and "final model")
    History.add_round = dying(History.add_round, lambda _, record: f"round {record.round}")
    History.add_evaluation = dying(History.add_evaluation, lambda *_: "evaluation")
    History.put_document = dying(
        History.put_document, lambda _, name, __: name in ("settings", "layout", "ending") and name
    )
    coordinator(directory, settings)
