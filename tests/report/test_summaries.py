"""What a report says first, read as Markdown."""

import datetime

import pytest

from tracefit.analysis.document.model import label_words
from tracefit.analysis.document.result import escaped

TRIAL = """name = "slots"
[workload]
trace = "trace.jsonl"
[server]
kind = "simulator"
model = "llama-3.1-8b"
gpu = "H100-SXM"
price_per_hour = 2
[configs.few]
max_num_seqs = 1
[configs.many]
max_num_seqs = 8
[slo]
ttft_ms = 300
"""


@pytest.mark.system
def test_the_summary_has_the_flags_the_attainment_the_money_and_the_trust(cli, tmp_path, trace_file):
    # In each burst of four, one slot serves only the first in time: a reply takes over half a second.
    trace_file([(10 * (i // 4), 20, 100) for i in range(20)])
    (tmp_path / "e.toml").write_text(TRIAL)
    cli("run", tmp_path / "e.toml")
    text = cli("report", "slots", "--markdown").out
    few, many = (line for line in text.splitlines() if line.startswith("| ") and "--max-num-seqs" in line)
    assert "--max-num-seqs 1 | 25.0% | no" in few and "--max-num-seqs 8 | 100.0% | yes" in many
    assert "$1,460" in many  # $2 for 730 hours
    assert "$2.00 an hour" in text and f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d}" in text
    assert "**Not decision-eligible**" in text and "### How far to trust it" in text
    cli("report", "slots", "--out", tmp_path / "slots.md")
    assert (tmp_path / "slots.md").read_text().strip() == text.strip()


@pytest.mark.system
def test_the_table_under_a_sweeps_best_point_is_of_that_point(cli, released_store):
    text = cli("report", "sweep", "--markdown", "--store", released_store).out
    decision, row = text.splitlines()[0], next(line for line in text.splitlines() if "| default" in line)
    assert "with 8 in flight" in decision and "$0.919" in decision
    assert "| 100.0% | yes |" in row and "$0.919" in row


def test_users_text_stays_text_in_markdown():
    assert escaped("a|b\n# [x](y) <img> *c* _d_ e_f") == r"a\|b \# \[x\](y) &lt;img&gt; \*c\* \_d\_ e_f"


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("window=busiest:1m limit=36", "the busiest 1m, the first 36 requests"),
        ("since=2026-03-02T14:00:00 until=20m", "the log from 2026-03-02 14:00:00 up to 20m"),
        ("until=20m", "the log up to 20m"),
        ("speed=1.5", "at 1.5× speed"),
    ],
)
def test_a_label_is_shown_in_words(label, words):
    assert label_words(label) == words
