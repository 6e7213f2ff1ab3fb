import subprocess
import sys
from pathlib import Path

CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"


def assert_schemathesis_passes(url, token, folder, examples):
    command = [
        Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json",
        "--checks", CHECKS, "--phases", "coverage,fuzzing", "--max-examples", str(examples),
        "--seed", "1", "--header", f"Authorization: Bearer {token}",
        "--suppress-health-check", "all",
        "--exclude-path-regex", "/events$",  # It never ends, and takes no input.
    ]  # fmt: skip
    done = subprocess.run(command, cwd=folder, capture_output=True)
    print(done.stdout.decode(), done.stderr.decode())
    assert done.returncode == 0
