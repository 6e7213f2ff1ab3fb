"""Every fenced block of the manual is run by a test, or is listed here with the reason why not."""

import re

import pytest

from harness import ROOT
from manual.pages import PAGES

SNIPPETS, SHELL = "manual/test_snippets.py", "manual/test_shell_blocks.py"
TRAINERS, COMPOSE = "manual/test_trainers_page.py", "compose/test_compose.py"
HUB = "manual/test_hub_page.py"
STANDING = "client/standing/test_at_a_hub.py"
HEART = SNIPPETS, "test_the_heart_disease_walk_through"
DICTIONARY = "client/nocode/test_dictionary.py", "test_the_manual_s_files"
BACKUP = "server/federation/test_backup.py", "test_a_restored_run_trains_on"
LORA = "client/model/test_fine_tuning.py", "test_the_manuals_lora"
EXTENDING = "manual/test_extending.py", "test_a_correction_and_a_codec"
HOSTS = COMPOSE, "test_the_recipes_for_separate_hosts"
BENCHMARK, NOT_CODE = "a benchmark, run to measure the page's figures", "a diagram, or output"

# For each page, in the order of its blocks: the language, a piece of the text, and either the test
# (its file and the start of its name) or the reason.
BLOCKS = {
    "README.md": [
        ("sh", "make demo", "installs with pip, and runs these tests"),
        ("python", "localsgd.join", (SNIPPETS, "test_the_training_loops")),
        ("sh", "localsgd server", (SHELL, "test_the_readmes_coordinator")),
    ],
    "architecture.md": 2 * [("text", "", NOT_CODE)],
    "choosing-h.md": [("sh", "localsgd talk", (SHELL, "test_the_talk"))],
    "compression.md": [
        ("sh", "localsgd server", (SHELL, "test_compression")),
        *2 * [("sh", "benchmarks/", BENCHMARK)],
    ],
    "deploy.md": [
        ("sh", "localsgd server", (SHELL, "test_three_commands")),
        ("sh", "localsgd client", (SHELL, "test_three_commands")),
        ("sh", "cp -a run run-backup", BACKUP),
        ("sh", "mv run", BACKUP),
        ("sh", "--tls-certificate", (SHELL, "test_your_own_certificate")),
        ("sh", "docker compose up", (COMPOSE, "test_")),
        ("sh", "localsgd submit", (COMPOSE, "test_up_trains")),
        ("sh", "docker run -d", HOSTS),
        ("sh", "docker run --rm", HOSTS),
    ],
    "dictionary.md": [
        ("sh", "localsgd dictionary", DICTIONARY),
        *2 * [("toml", "version = 1", DICTIONARY)],
        ("sh", "--dry-run", DICTIONARY),
    ],
    "evaluation.md": [
        ("python", "def evaluate", (SNIPPETS, "test_evaluation")),
        ("python", "localsgd.personalize", (SNIPPETS, "test_a_personal_model")),
    ],
    "extending.md": [
        *3 * [("python", "# common/", EXTENDING), ("diff", "--- common/", EXTENDING)],
        ("sh", "localsgd simulate", EXTENDING),
    ],
    "faults.md": [("sh", "localsgd rollback", (SHELL, "test_going_back_by_hand"))],
    "fine-tuning.md": [
        ("python", "localsgd.join", LORA),
        ("sh", "localsgd export", LORA),
        ("python", "load_file", LORA),
    ],
    "hub.md": [
        *3 * [("sh", "localsgd", (HUB, "test_the_walk_through"))],
        ("python", "localsgd.submit", (HUB, "test_from_python_and_over_rest")),
        ("sh", "curl", (HUB, "test_from_python_and_over_rest")),
        ("sh", "benchmarks/", BENCHMARK),
    ],
    "input-files.md": [("sh", "--dry-run", (SHELL, "test_a_dry_run"))],
    "monitoring.md": [
        ("sh", "localsgd dashboard", (SHELL, "test_changing_settings_and_reopening")),
        ("sh", "curl", (SHELL, "test_changing_settings_and_reopening")),
        ("sh", "localsgd compare", ("manual/test_comparing.py", "test_the_commands")),
        ("python", "mlflow", ("manual/test_comparing.py", "test_the_recipe_for_mlflow")),
    ],
    "performance.md": 5 * [("sh", "benchmarks/", BENCHMARK)],
    "privacy.md": [
        ("python", "localsgd.Privacy", (SNIPPETS, "test_a_private_loop")),
        ("sh", "--epsilon", ("app/simulation/test_private_clients.py", "test_the_manuals_command")),
    ],
    "python-api.md": 3 * [("python", "coordinate", (SNIPPETS, "test_the_coordinator_in_python"))],
    "secure-aggregation.md": [("sh", "localsgd server", (SHELL, "test_secure_aggregation"))],
    "settings.md": [("sh", "run.toml", (SHELL, "test_each_way_to_give_a_setting"))],
    "simulator.md": [
        ("sh", "localsgd simulate", (SHELL, "test_the_simulators_commands")),
        *3 * [("python", "", (SNIPPETS, "test_the_simulator"))],
    ],
    "standing-site.md": [
        ("sh", "localsgd site", (STANDING, "test_a_script")),
        ("toml", "min_local_steps", (STANDING, "test_the_manuals_policy")),
        ("sh", "localsgd approve", (STANDING, "test_the_manuals_policy")),
        ("ini", "ExecStart", (STANDING, "test_the_systemd_unit")),
    ],
    "trainers.md": [
        ("python", "localsgd.lightning", (TRAINERS, "test_lightning")),
        ("python", "localsgd.transformers", (TRAINERS, "test_the_trainer")),
        ("python", "AveragedModel", (TRAINERS, "test_lightning_and_then_an_average")),
    ],
    "your-own-files.md": [
        ("sh", "grep -v", HEART),
        ("sh", "--dry-run", HEART),
        ("sh", "--dir heart", HEART),
        ("text", "", NOT_CODE),
        ("sh", "localsgd predict", HEART),
        ("text", "", NOT_CODE),
        ("python", "load_model", HEART),
        ("sh", "--batch-size full", (SHELL, "test_local_gd_on_a_table")),
    ],
    "your-own-model.md": 5 * [("python", "localsgd.join", (SNIPPETS, "test_the_training_loops"))],
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_block_is_accounted_for(page):
    fence = r"^[ >]*(`{3,}|~{3,})(.*?)\n(.*?)^[ >]*\1"
    found = re.findall(fence, page.read_text(encoding="utf-8"), re.M | re.S)
    listed = BLOCKS.get(page.name, [])
    assert len(found) == len(listed), "run each block in a test, and list it in BLOCKS"
    for (_, language, text), (expected, piece, cover) in zip(found, listed, strict=True):
        assert language == expected and piece in text, text
        if isinstance(cover, tuple):
            file, test = cover
            assert f"\ndef {test}" in (ROOT / "tests" / file).read_text(encoding="utf-8")
