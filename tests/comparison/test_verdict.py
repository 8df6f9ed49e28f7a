"""The statistics of a verdict, against published figures and seeded trials."""

import numpy as np
import pytest

from tracefit.analysis.comparison.estimates import drift_regression
from tracefit.analysis.experiments.schedule import round_order

PUBLISHED = [516.55, 1632.41, 517.89, 1688.40, 518.55, 1631.16]  # an A100 at $1.39 an hour, B C B C B C
SIX = list("BCBCBC")


def figures(tmp_path, text=None, encoding="utf-8"):
    rows = "".join(f"{config},{value}\n" for config, value in zip(SIX, PUBLISHED, strict=True))
    path = tmp_path / "figures.csv"
    path.write_text(text or f"config,output_tok_s\n{rows}", encoding=encoding)
    return path


def test_the_published_run_gives_the_published_verdict(cli, tmp_path):
    rows = cli("compare", figures(tmp_path), "--price", 1.39, "--json").json["comparisons"]
    found = {(r["metric"], r["method"]): r for r in rows}

    def change(method):
        return [round(found["output_tok_s", method][key], 1) for key in ("change_pct", "low_pct", "high_pct")]

    assert change("phase_contrast") == [217.8, 189.5, 246.2]
    assert change("drift_regression") == [218.7, 205.0, 233.0]
    assert {row["verdict"] for row in rows} == {"better"}
    assert "$0.234 against $0.746" in cli("compare", figures(tmp_path), "--price", 1.39).out


def trials(configs, effect=0.0, count=5000):
    """Values with 1% noise and 2% of drift a position; every config but the first has `effect`."""
    rng = np.random.default_rng(2026)
    true = 0.02 * np.arange(len(configs)) + np.log1p(effect) * (np.array(configs) != configs[0])
    return np.exp(true + rng.normal(0, 0.01, (count, len(configs))))


def test_with_no_difference_the_interval_holds_zero_95_times_in_100():
    changes = [drift_regression(SIX, values, "B")["C"] for values in trials(SIX)]
    assert 0.93 <= np.mean([c.low_pct <= 0 <= c.high_pct for c in changes]) <= 0.97


def test_six_positions_find_a_five_percent_change():
    assert np.mean([drift_regression(SIX, v, "B")["C"].low_pct > 0 for v in trials(SIX, 0.05, 1000)]) > 0.92


def test_five_equal_configs_rarely_name_a_winner():
    configs = ["ABCDE"[i] for number in range(3) for i in round_order(5, number)]
    changes = [drift_regression(configs, values, "A", comparisons=4).values() for values in trials(configs)]
    assert np.mean([any(not c.low_pct <= 0 <= c.high_pct for c in each) for each in changes]) <= 0.06


def test_five_configs_in_a_file_get_the_corrected_interval(cli, tmp_path):
    configs = ["ABCDE"[i] for number in range(3) for i in round_order(5, number)]
    values = trials(configs, count=1)[0]
    text = "config,output_tok_s\n" + "".join(f"{c},{v}\n" for c, v in zip(configs, values, strict=True))
    row = cli("compare", figures(tmp_path, text), "--json").json["comparisons"][0]
    plain = drift_regression(configs, values, "A")["B"]
    width = np.log((100 + row["high_pct"]) / (100 + row["low_pct"])) / np.log(
        (100 + plain.high_pct) / (100 + plain.low_pct)
    )
    assert width == pytest.approx(
        3.111 / 2.262, abs=0.002
    )  # t at 0.05 / 4 and at 0.05, on 9 degrees of freedom


@pytest.mark.parametrize("configs", [3, 4, 5])
def test_two_rounds_give_every_config_the_same_mean_position(configs):
    order = [i for number in range(4) for i in round_order(configs, number)]
    assert len({np.mean([p for p, i in enumerate(order) if i == config]) for config in range(configs)}) == 1


def test_the_rounds_that_it_asks_for_settle_the_question():
    first = drift_regression(SIX, [100, 102.5, 101.5, 101, 99.5, 102], "B")["C"]
    assert first.low_pct < 0 < first.high_pct
    longer = list("BC" * (3 + first.more_rounds))
    settled = [
        drift_regression(longer, v, "B")["C"].low_pct > 0 for v in trials(longer, first.change_pct / 100, 300)
    ]
    assert np.mean(settled) > 0.7


def test_one_round_gives_a_change_with_no_interval():
    change = drift_regression(["B", "C"], [100, 110], "B")["C"]
    assert (change.change_pct, change.low_pct) == (pytest.approx(10), None)


def test_a_faster_second_machine_is_not_taken_for_a_better_config():
    change = drift_regression(SIX, [100, 100, 100, 130, 130, 130], "B", machines=list("aaabbb"))["C"]
    assert change.change_pct == pytest.approx(0, abs=1e-6)


def test_a_file_as_a_spreadsheet_saves_it_reads_the_same(cli, tmp_path):
    rows = "".join(
        f"{c};{v:,.2f}\r\n".translate(str.maketrans(".,", ",.")) for c, v in zip(SIX, PUBLISHED, strict=True)
    )
    path = figures(tmp_path, f"A100 run\r\n\r\nConfig;Output_tok_s\r\n{rows};\r\n", "utf-16")
    assert round(cli("compare", path, "--json").json["comparisons"][0]["change_pct"], 1) == 218.7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("config,speed\nB,1\n", "no header"),
        ("config,output_tok_s\nB,1\nC,nan\n", "line 3"),
        ("config,output_tok_s\nB,1\nC,-4\n", "line 3"),
        ("config,output_tok_s\nB,1\nC,1,632.41\n", "more cells"),
        ("config;output_tok_s\nB;1,632\nC;1,700\n", "thousands or decimals"),
        ("config,output_tok_s\nB,1\nB,2\n", "needs 2"),
        ("config,output_tok_s\nB,1\nC,2\nTotal,3\n", "line 4: Total looks like a sum"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(cli, tmp_path, text, message):
    assert message in cli("compare", figures(tmp_path, text), status=2).err


def test_means_stand_beside_their_own_change_and_the_one_without_drift(cli, tmp_path):
    """Two equal configs on a machine that gains a tenth a position: C only ran later."""
    rows = "".join(f"{config},{100 * 1.1**i}\n" for i, config in enumerate(SIX))
    file = figures(tmp_path, f"config,output_tok_s\n{rows}")
    (row,) = (
        r for r in cli("compare", file, "--json").json["comparisons"] if r["method"] == "drift_regression"
    )
    assert (row["baseline_value"], row["value"]) == pytest.approx((121, 133.1))
    assert (row["raw_change_pct"], row["change_pct"]) == pytest.approx((10, 0), abs=1e-6)
    assert row["adjusted_value"] == pytest.approx(121)
    assert "+10.0% before drift is removed" in cli("compare", file).out
