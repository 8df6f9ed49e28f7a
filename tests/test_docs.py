"""The manual's queries, programs and links, tried as a reader would."""

import re
import shutil
from pathlib import Path

import pytest

from docs.generate import pages
from tracefit import analysis

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs" / "sql.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"### (.*?)\n.*?```sql\n(.*?)```", GUIDE, re.DOTALL))


@pytest.fixture(scope="module")
def answer(released_original):
    with analysis.connect(released_original) as connection:
        yield lambda start: connection.sql(next(q for t, q in RECIPES.items() if t.startswith(start))).pl()


@pytest.mark.parametrize("question", RECIPES)
def test_every_recipe_has_an_answer_in_every_column(answer, question):
    rows = answer(question)
    assert rows.height
    assert [column.name for column in rows if column.null_count() == rows.height] == []


def test_recipes_agree_with_each_other(answer):
    assert len(RECIPES) >= 15
    at_2_50, at_4 = answer("What does a million").sort("config"), answer("And at our own")
    assert (at_4["usd_per_m_output"] / at_2_50["usd_per_m_output"]).to_list() == pytest.approx([1.6, 1.6])
    assert answer("Which tenant")["share"].sum() == pytest.approx(2)
    assert answer("Does the traffic fit")["fits"].to_list() == [False, True]
    assert set(answer("Who was preempted")["config"]) == {"kv-16bit"}
    assert answer("Do long prompts")["requests"].sum() == 6 * 36


def test_the_python_examples_run(monkeypatch, capsys, tmp_path):
    shutil.copytree(ROOT / "sample_traces", tmp_path / "sample_traces")
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL):
        exec(example, {})
    run, plan, summary = capsys.readouterr().out.splitlines()
    assert (run.split()[0], plan[:3]) == ("1.0", "(1,")
    ttft_ms, meets = summary.split()
    assert 0 < float(ttft_ms) < 500 and meets == "True"


def test_the_reference_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m docs.generate`"


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
