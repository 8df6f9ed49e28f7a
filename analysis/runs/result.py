"""The result of one run, simulated or measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tracefit.analysis.document.model import (
    Document,
    Row,
    Section,
    Table,
    cell,
    counted,
    label_words,
    share,
    small_dollars,
)
from tracefit.analysis.document.result import Result
from tracefit.analysis.store import Store
from tracefit.analysis.store.diagnostics import with_codes

TITLES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "worst_gap": "worst gap",
    "e2e": "end to end",
    "wait": "client wait",
}
_STATISTICS = ("mean", "p50", "p95", "p99")
_CLASSES = """
SELECT slo_class, requests, slo_attainment, slo_target, keeps_target
FROM slo_by_class WHERE run_id = ? ORDER BY 1
"""


@dataclass(frozen=True)
class RunResult(Result):
    store: Store = field(repr=False)
    summary: Row  # its row of `run_summary`
    slo_by_class: list[Row]

    @classmethod
    def of(cls, store: Store, run_id: str) -> "RunResult":
        row = store.query("SELECT * FROM run_summary WHERE run_id = ?", [run_id]).row(0, named=True)
        row["warnings"] = row["warnings"] and with_codes(store, run_id, row["warnings"])
        classes = [] if row["slo_classes_short"] is None else store.query(_CLASSES, [run_id]).to_dicts()
        return cls(store, row, classes)

    @property
    def run_id(self) -> str:
        return str(self.summary["run_id"])

    @property
    def warnings(self) -> list[str]:
        return list(self.summary["warnings"] or ())

    @property
    def exit_status(self) -> int:
        return int(self.summary["status"] != "complete")

    def as_json(self) -> dict[str, Any]:
        return self.summary | {"slo_by_class": self.slo_by_class}

    @property
    def frames(self) -> dict[str, pl.DataFrame]:
        requests = self.store.query("FROM requests WHERE run_id = ? ORDER BY arrival_ms", [self.run_id])
        return super().frames | {"requests": requests}

    def document(self) -> Document:
        run = self.summary
        document = Document(
            f"Run {self.run_id}",
            run_answer(run),
            run["source"],
            run["started_at"],
            caution=None if run["status"] == "complete" else f"The run is {run['status']}",
            warnings=self.warnings,
        )
        if run["slo_attainment"] is not None:
            document.evidence.append(f"{share(run['slo_attainment'])} of its requests met the SLO.")
        if run["itl_attainment"] is not None:
            within = share(run["itl_attainment"])
            document.evidence.append(f"{within} of the gaps between its tokens were within the ITL limit.")
        document.evidence += [
            f"{each['slo_class']}: {share(each['slo_attainment'])} of "
            f"{counted(each['requests'], 'request')}, which {'keeps' if each['keeps_target'] else 'MISSES'} "
            f"its target of {100 * each['slo_target']:g}%."
            for each in self.slo_by_class
        ]
        if run["requests"]:
            rows = [(title, *(run[f"{name}_{s}_ms"] for s in _STATISTICS)) for name, title in TITLES.items()]
            document.sections.append(
                Section("The figures", _figures(run), [Table(("ms", *_STATISTICS), rows)])
            )
        return document


def run_answer(run: Mapping[str, Any]) -> str:
    """A row of `run_summary` in one sentence."""
    if not run["output_tok_s"]:
        return f"The run is {run['status']}, and has no figures."
    usd = run["usd_per_m_output"]
    cost = f", at {small_dollars(usd)} per million output tokens over its window" if usd else ""
    return (
        f"{run['requests']:,} requests {label_words(run['load'])} ran at {run['output_tok_s']:,.0f} output "
        f"tokens a second with a p95 TTFT of {run['ttft_p95_ms']:,.0f} ms{cost}."
    )


def _figures(run: Row) -> list[str]:
    lines = [
        f"{run['trace']}, {label_words(run['workload'])}: {counted(run['requests'], 'request')} in "
        f"{cell(run['duration_s'])} s, of which {run['failed']:,} failed, with {cell(run['input_tok_s'])} "
        "input tokens a second."
    ]
    if run["prefix_hit_rate"]:
        lines.append(f"The prefix cache served {run['prefix_hit_rate']:.1%} of the prompt tokens.")
    if run["peak_kv_usage"] is not None:
        lines.append(
            f"The KV cache was {run['peak_kv_usage']:.0%} full at its peak, with {cell(run['preemptions'])} "
            "preemptions."
        )
    if run["usd_per_m_output"] and run["load"].startswith("speed") and not run["overloaded"]:
        lines.append(
            "With recorded timing the cost includes idle time. Compare configs by their cost at capacity."
        )
    return lines
