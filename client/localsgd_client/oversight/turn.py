"""What `localsgd site` tells the command that it starts, in one environment variable."""

import functools
import hashlib
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from google.protobuf.json_format import MessageToDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from localsgd_client.policy import Policy
from localsgd_common.errors import SettingsError
from localsgd_protos import training_pb2 as pb

VARIABLE = "LOCAL_SGD_TURN"
"""Not `LOCALSGD_*`, since a coordinator reads each of those as a setting."""
RUN_ID = "[0-9a-f]{16}"


class Turn(BaseModel):
    """One start of a site's command. All of it is the site's own, but for the run's id."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    site: str
    run_id: Annotated[str, Field(pattern=f"^{RUN_ID}$")]
    state_dir: Path
    """The agent's. Keys and privacy ledgers last there, whatever folder a script names."""
    folder: Path
    """The site's own folder for this run, with its log, and a script's state by default."""
    lease: Path
    """The agent holds this lock for as long as the command may live."""
    policy: Policy | None
    approved: str | None
    """The digest of the terms that a person has approved, if the policy asks for that."""

    def bind(self, policy: Policy) -> Policy:
        return policy.within(self.policy) if self.policy else policy

    def output(self, given: Path | None) -> Path:
        """Return where a no-code site's model goes in this run."""
        if given is None:
            return self.folder / f"{self.site}.safetensors"
        return given.parent / self.run_id / given.name

    def files_of_all_runs(self, name: str) -> list[Path]:
        """Return the files that match `name` in the folder of any of the site's runs."""
        return sorted(self.folder.parent.glob(f"*/{name}"))

    def variables(self) -> dict[str, str]:
        return {VARIABLE: self.model_dump_json(exclude_unset=True)}


def rules_of_agent(policy: Policy | None) -> Policy:
    """Return what an agent enforces. Nobody is watching, so `config` is "plain" by default."""
    policy = policy or Policy()
    return policy.model_copy(update={"config": "plain"}) if policy.config is None else policy


def current_turn() -> Turn | None:
    """Return this process's turn, if an agent has started it. It then dies with that agent."""
    text = os.environ.get(VARIABLE)
    return _take_turn(text) if text else None


def terms_of(run: pb.Welcome) -> dict[str, Any]:
    return MessageToDict(run, preserving_proto_field_name=True)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.cache
def _take_turn(text: str) -> Turn:
    try:
        turn = Turn.model_validate_json(text)
    except (ValidationError, SettingsError):
        raise SettingsError(
            f"cannot read {VARIABLE}; `localsgd site` and its command need the same localsgd"
        ) from None
    if not turn.folder.is_dir():
        raise SettingsError(
            f"`localsgd site` keeps its state in {turn.state_dir}, which this command cannot see; "
            "in a container, mount it at the same path"
        )
    if sys.platform != "win32":
        watch = functools.partial(_die_with_agent, turn.lease)
        threading.Thread(target=watch, name="localsgd lease", daemon=True).start()
    return turn


def _die_with_agent(lease: Path) -> None:
    """Signals to the command's process group miss some processes, such as torchrun's workers."""
    import fcntl

    with suppress(FileNotFoundError), lease.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    # No farewell, so that the coordinator waits for the process that takes this one's place.
    os.kill(os.getpid(), signal.SIGKILL)
