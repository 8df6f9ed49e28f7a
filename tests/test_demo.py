import pytest


@pytest.mark.system
def test_the_demo_compares_a_real_choice_and_answers_three_questions(cli, sql, prefect):
    result = cli("demo", "--json").json
    (verdict,) = (row for row in result["comparisons"] if row["deciding"])
    assert (verdict["config"], verdict["source"], verdict["decision_eligible"]) == (
        "kv-fp8",
        "emulated",
        False,
    )
    assert verdict["low_pct"] < verdict["change_pct"] > 5
    assert [run["config"] for run in sql("FROM runs ORDER BY position")] == ["kv-16bit", "kv-fp8"] * 3
    assert result["cost"][0]["usd_per_m_output"] > result["cost"][1]["usd_per_m_output"]
    assert {row["config"] for row in result["preemption"]} == {"kv-16bit"}
    assert [row["fits"] for row in result["kv_fit"]] == [False, True]
    assert sql("SELECT count(*) AS n FROM profiles") == [{"n": 1}]
