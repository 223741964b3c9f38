import json

import pytest

from graph_proposer.cli import main
from tests.product.checkpoints import TARGET


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Only a config: the target's weights are never needed."""
    folder = tmp_path_factory.mktemp("target with spaces")
    (folder / "config.json").write_text(json.dumps(TARGET.config))
    return str(folder)


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status = 0
        try:
            main(["check", "--files-only", "--json", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        report = json.loads(capsys.readouterr().out)
        assert status == int(not report["ok"]) == any(problem["severity"] == "fault" for problem in report["problems"])
        assert all(problem["cure"] for problem in report["problems"])
        # Wherever the weights were read, --files-only says that it left them to vLLM. One test looks for that.
        report["problems"] = [problem for problem in report["problems"] if "--files-only" not in problem["cure"]]
        return report

    return run
