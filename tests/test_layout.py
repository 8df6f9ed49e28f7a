"""What may import what, and what every command offers."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tracefit import analysis, flows, replay
from tracefit.flows.cli.app import app

ROOT = Path(__file__).parents[1]


def imports(folder):
    """The full name of everything that a folder's files import absolutely, inside functions too."""
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert folder.startswith("replay") and node.level == 1, f"{path} imports a relative name"
    assert found
    return found


def test_the_client_needs_only_httptools_and_msgspec():
    assert {name.split(".")[0] for name in imports("replay/client")} - sys.stdlib_module_names == {
        "httptools",
        "msgspec",
    }


@pytest.mark.parametrize("words", [["--help"], ["sql", "SELECT count(*) FROM run_summary"]])
def test_help_and_sql_load_no_heavy_library(released_store, words):
    code = (
        "import sys; from tracefit.flows.cli import main; status = main(sys.argv[1:]);"
        "print(status, sorted({'prefect', 'numba', 'scipy', 'altair'} & sys.modules.keys()))"
    )
    out = subprocess.check_output([sys.executable, "-c", code, *words, "--store", released_store], text=True)
    assert out.splitlines()[-1] == "0 []"


@pytest.mark.system
def test_every_help_has_an_example_and_the_common_options(cli):
    assert "Example: tracefit demo" in cli("--help").out
    commands = [name for name in app if not name.startswith("-")]
    assert {"demo", "ingest", "run", "plan", "reap"} < set(commands)
    for name in commands:
        text = " ".join(cli(name, "--help").out.split())
        assert [part for part in (f"Example: tracefit {name}", "--store", "--json") if part not in text] == []


@pytest.mark.parametrize("package", [replay, analysis, flows], ids=lambda package: package.__name__)
def test_every_public_name_is_there_and_documented(package):
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    assert package.__all__
    for name in package.__all__:
        assert callable(getattr(package, name))
        assert f"`{name}`" in page or f"`{name}(" in page
