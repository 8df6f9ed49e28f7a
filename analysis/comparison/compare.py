"""The rows of `comparisons`: for a stored experiment, for two runs, or for a CSV file of throughputs."""

import datetime
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

import polars as pl

from tracefit.analysis.comparison import eligibility
from tracefit.analysis.comparison.eligibility import FEW_POSITIONS, ONLY_FIGURES, OTHER_BASELINE, UNFINISHED
from tracefit.analysis.comparison.estimates import (
    AT_CAPACITY,
    COST,
    LATENCIES,
    METRICS,
    RATES,
    Change,
    deciding_metric,
    drift_regression,
    phase_contrast,
)
from tracefit.analysis.document.model import Row
from tracefit.analysis.metrics.summary import latency_figures
from tracefit.analysis.metrics.token_times import itl_figures
from tracefit.analysis.store import Store
from tracefit.analysis.store.damage import require_runs
from tracefit.analysis.store.diagnostics import of_runs
from tracefit.analysis.store.runs import stored_gaps
from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import usd
from tracefit.replay.core.sheet import read_sheet
from tracefit.replay.core.sql import among
from tracefit.replay.core.text import MIB, read_text

_RUNS = """
SELECT s.* EXCLUDE (load), r.workload_digest, r.model_revision, r.engine_version, r.gpu_uuid, r.machine,
       r.requested_config, r.effective_config, r.unverified, c.note, c.failed_speed / c.speed AS bracket,
       s.load, coalesce(c.offered_s, s.duration_s) AS seconds, c.run_id IS NOT NULL AS at_capacity
FROM execution_runs AS k
JOIN run_summary AS s USING (run_id)
JOIN runs AS r USING (run_id)
LEFT JOIN parts.capacities AS c USING (run_id)
WHERE s.experiment = ? AND s.execution = ?
ORDER BY s.position, s.started_at
"""
_ONE_RUN = """
SELECT s.*, r.workload_digest, r.model_revision, r.engine_version, r.gpu_uuid, r.machine, r.requested_config,
    r.effective_config, r.unverified, NULL::VARCHAR AS note, s.duration_s AS seconds
FROM (FROM run_summary WHERE run_id = $1) AS s JOIN (FROM runs WHERE run_id = $1) AS r USING (run_id)
"""
_OK_REQUESTS = "SELECT * EXCLUDE (gap_high, gap_low) FROM parts.requests WHERE status = 'ok' AND {}"


@dataclass(frozen=True)
class _Reasons:
    """The reasons not to act on one config's comparison with the baseline."""

    void: list[Diagnostic] = field(default_factory=list)
    general: list[Diagnostic] = field(default_factory=list)
    runs: pl.DataFrame | None = None


def find_execution(store: Store, experiment: str, execution: int | None = None) -> Row:
    """The record of an experiment's latest execution, or of the one that is asked for."""
    known = store.query("SELECT * FROM parts.experiments ORDER BY execution, started_at")
    found = known.filter(experiment=experiment)
    if execution:
        found = found.filter(
            pl.Series([number == execution for number in found["execution"]], dtype=pl.Boolean)
        )
    if found.is_empty():
        names = ", ".join(known["experiment"].unique().sort()) or "none"
        which = f"execution {execution} of " if execution else ""
        raise InputError(f"The store has no {which}experiment {experiment!r}. Its experiments: {names}.")
    return found.row(-1, named=True)


def compare_experiment(store: Store, record: Row, price_per_hour: float | None = None) -> list[Row]:
    """Compare each config with the baseline in every cell. `price_per_hour` replaces the stored prices."""
    key = [record["experiment"], record["execution"]]
    run_ids = store.query("SELECT run_id FROM runs WHERE experiment = ? AND execution = ?", key)["run_id"]
    require_runs(store, set(run_ids))
    stored = of_runs(store, run_ids)
    runs = store.query(_RUNS, key).with_columns(
        load=pl.when("at_capacity").then(pl.lit(AT_CAPACITY)).otherwise("load")
    )
    if price_per_hour:
        runs = runs.with_columns(price_per_hour=pl.lit(price_per_hour))
    unforced = _unforced(store, run_ids)
    done = store.query(
        "SELECT DISTINCT position FROM parts.positions WHERE experiment = ? AND execution = ?", key
    ).height
    unfinished = UNFINISHED(done=done, positions=record["positions"])
    cells = runs.partition_by("workload", "load", as_dict=True)
    varied = record["varied"]
    rows: list[Row] = []
    for (workload, load), cell in cells.items():
        measured = cell.filter(pl.col("output_tokens") > 0)["config"]
        present = [name for name in record["configs"] if name in measured]
        if len(present) < 2:
            continue
        baseline, against = present[0], {}
        for config in present[1:]:
            pair = cell.filter(pl.col("config").is_in([baseline, config]))
            general = [
                *eligibility.reasons(pair, varied, load, stored),
                *([unfinished] if done < record["positions"] else []),
            ]
            if baseline != record["configs"][0]:
                general.append(OTHER_BASELINE(baseline=record["configs"][0], other=baseline))
            against[config] = _Reasons([*eligibility.voiding_reasons(pair, varied, unforced)], general, pair)
        positions = _by_position(store, cell)
        shared = {
            "experiment": key[0],
            "execution": key[1],
            "workload": workload,
            "load": load,
            "source": cell["source"][0],
        }
        rows += _compare_cell(
            positions,
            baseline,
            against,
            shared,
            deciding=deciding_metric(record["metric"], load, priced=not positions[COST].null_count()),
            comparisons=(len(present) - 1) * len(cells),
            interleaved=not eligibility.HARDWARE & set(varied),
            resolution=math.log(max(cell["bracket"].drop_nulls(), default=1)),
        )
    return rows


def compare_runs(store: Store, baseline: str, other: str, price_per_hour: float | None = None) -> list[Row]:
    """Compare two runs. Each is one observation, so the changes have no interval."""
    if baseline == other:
        raise InputError("Name two different runs.")
    found = [store.query(_ONE_RUN, [run_id]) for run_id in (baseline, other)]
    for run_id, run in zip((baseline, other), found, strict=True):
        if run.is_empty() or not run["output_tokens"][0]:
            raise InputError(f"The store has no run {run_id} with figures. `tracefit list runs` lists them.")
    require_runs(store, {baseline, other})
    runs = pl.concat(found).with_columns(config="run_id", position=pl.int_range(2), block=1)
    if price_per_hour:
        runs = runs.with_columns(price_per_hour=pl.lit(price_per_hour))
    # Whatever differs between the two was chosen by whoever names them.
    varied = ["model", "engine", *(["gpu"] if runs.select("gpu", "gpu_uuid").n_unique() > 1 else [])]
    unforced = _unforced(store, runs["run_id"])
    first, source = runs.row(0, named=True), min(runs["source"], key="measured".__eq__)
    general = [*eligibility.reasons(runs, varied, first["load"], of_runs(store, runs["run_id"]))]
    against = {other: _Reasons([*eligibility.voiding_reasons(runs, varied, unforced)], general, runs)}
    positions = _by_position(store, runs)
    shared = {
        "experiment": None,
        "execution": None,
        "workload": first["workload"],
        "load": first["load"],
        "source": source,
    }
    deciding = deciding_metric(None, first["load"], priced=not positions[COST].null_count())
    return [
        *_compare_cell(
            positions, baseline, against, shared, deciding=deciding, comparisons=1, interleaved=False
        )
    ]


def compare_figures(
    name: str, configs: Sequence[str], output_tok_s: Sequence[float], price_per_hour: float | None
) -> list[Row]:
    """Compare throughputs that were measured elsewhere, one a position. The first config is the baseline."""
    positions = pl.DataFrame({"config": configs, "output_tok_s": output_tok_s}).with_columns(
        usd(pl.lit(price_per_hour, pl.Float64), 1e6 / pl.col("output_tok_s")).alias(COST),
        position=pl.int_range(pl.len()),
        machine=None,
    )
    own = _Reasons(general=[ONLY_FIGURES()])
    against = {config: own for config in configs if config != configs[0]}
    shared = {"experiment": name, "execution": None, "workload": None, "load": None, "source": None}
    return list(
        _compare_cell(positions, configs[0], against, shared, deciding=RATES[0], comparisons=len(against))
    )


def save_comparisons(store: Store, rows: list[Row]) -> None:
    """Store the rows of one execution; they replace any that it had."""
    if rows:
        frame = pl.DataFrame(rows, infer_schema_length=None).drop("raw_change_pct", "adjusted_value")
        store.append("comparisons", frame.with_columns(computed_at=datetime.datetime.now(datetime.UTC)))


def _unforced(store: Store, run_ids: pl.Series) -> list[str]:
    """The runs in which a reply did not have the length that was asked for."""
    wrong = f"status IN ('short_output', 'long_output') AND {among('run_id', run_ids)}"
    return store.query(f"SELECT DISTINCT run_id FROM parts.requests WHERE {wrong}")["run_id"].to_list()


def _by_position(store: Store, cell: pl.DataFrame) -> pl.DataFrame:
    """Pool each position's blocks: rates over their summed time, and latencies over all of their requests."""
    seconds, output = pl.col("seconds").sum(), pl.col("output_tokens").sum()
    positions = cell.group_by("position", maintain_order=True).agg(
        "run_id",
        pl.col("config", "machine", *LATENCIES).first(),
        (usd(pl.col("price_per_hour").first(), seconds) / output * 1e6).alias(COST),
        output_tok_s=output / seconds,
        input_tok_s=pl.col("prompt_tokens").sum() / seconds,
    )
    for position, run_ids in positions.filter(pl.col("run_id").list.len() > 1)["position", "run_id"].rows():
        pooled = latency_figures(store.query(_OK_REQUESTS.format(among("run_id", run_ids))))
        pooled |= itl_figures(stored_gaps(store, run_ids))
        positions = positions.with_columns(
            pl.when(position=position).then(pooled.get(name)).otherwise(name).alias(name)
            for name in LATENCIES
        )
    return positions


def _compare_cell(
    positions: pl.DataFrame,
    baseline: str,
    against: dict[str, _Reasons],
    shared: Row,
    *,
    deciding: str,
    comparisons: int,
    interleaved: bool = True,
    resolution: float = 0.0,
) -> Iterator[Row]:
    for metric in (name for name in METRICS if name in positions.columns):
        usable = positions.filter(
            pl.col(metric).is_finite(), pl.col(metric) > 0, pl.col("config").is_in([baseline, *against])
        )
        configs, values = usable["config"].to_list(), usable[metric].to_list()
        if baseline not in configs:
            continue
        means = {name: geometric_mean(usable.filter(config=name)[metric]) for name in set(configs)}
        changes = drift_regression(
            configs,
            values,
            baseline,
            positions=usable["position"].to_list(),
            machines=usable["machine"].to_list() if interleaved else None,
            comparisons=comparisons,
            drift=interleaved,
            resolution=resolution,
        )
        for config in (name for name in against if name in changes):
            methods, own = {"drift_regression": changes[config]}, against[config]
            if configs == [baseline, config] * 3 and usable["machine"].n_unique() == 1:
                methods["phase_contrast"] = phase_contrast(
                    values, comparisons=comparisons, resolution=resolution
                )
            reasons = [*own.void, *own.general]
            if own.runs is not None:
                reasons += eligibility.metric_reasons(own.runs, shared["load"], metric)
            if changes[config].low_pct is None and not reasons:
                reasons.append(FEW_POSITIONS())
            for method, change in methods.items():
                yield (
                    shared
                    | asdict(change)
                    | {
                        "config": config,
                        "baseline": baseline,
                        "metric": metric,
                        "deciding": metric == deciding and method == "drift_regression",
                        "method": method,
                        "baseline_value": means[baseline],
                        "value": means[config],
                        "verdict": "inconclusive" if own.void else verdict(change, metric),
                        "decision_eligible": not reasons,
                        "reasons": reasons,
                        "reason_codes": [reason.code for reason in reasons],
                        "raw_change_pct": 100 * (means[config] / means[baseline] - 1),
                        "adjusted_value": means[baseline] * (1 + change.change_pct / 100),
                    }
                )


def verdict(change: Change, metric: str) -> str:
    """The verdict on a change: `better` or `worse` only if its interval leaves zero out."""
    if change.low_pct is None or change.high_pct is None or change.low_pct <= 0 <= change.high_pct:
        return "inconclusive"
    return "better" if (change.change_pct > 0) == (metric in RATES) else "worse"


# The CSV file of `tracefit compare`: config,output_tok_s, with a row for each position, in order

_MOST_CONFIGS = 200
_PLAIN = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_SUMMING = re.compile(r"(grand |sub)?total:?|sum|mean|average", re.IGNORECASE)
_SWAP_MARKS = str.maketrans(".,", ",.")


def read_figures(path: Path) -> tuple[list[str], list[float]]:
    """The configs and their throughputs, from the file as a spreadsheet may have saved it."""
    content = read_text(path, MIB, "a CSV file with a row for each position: config,output_tok_s")
    if not (sheet := read_sheet(path, content, ("config", "output_tok_s"))):
        raise InputError(
            f"{path} has no header with the columns config and output_tok_s. Add one, then a row a position."
        )
    rows = [(line, cells.get("config", ""), cells.get("output_tok_s", "")) for line, cells in sheet[1]]
    texts = [re.sub(r"[\s'’]", "", text) for _, _, text in rows]
    # The whole column must read one way: with a decimal point, or with a decimal comma.
    readings = [[_number(text) for text in texts], [_number(text.translate(_SWAP_MARKS)) for text in texts]]
    whole = [reading for reading in readings if all(reading)]
    if not whole:
        fewest_bad = min(readings, key=lambda reading: reading.count(0))
        line, _, text = rows[fewest_bad.index(0)]
        raise InputError(
            f"{path}, line {line}: {text[:40]!r} is not a throughput above 0. Correct it or remove the row."
        )
    if whole[0] != whole[-1] and any("," in text for text in texts):
        raise InputError(
            f"{path}: a comma in output_tok_s may mark thousands or decimals. Write the numbers as in 1632.4."
        )
    configs = [config for _, config, _ in rows]
    if "" in configs:
        raise InputError(f"{path}, line {rows[configs.index('')][0]}: the config is empty. Name it.")
    if configs and _SUMMING.fullmatch(configs[-1]) and configs.count(configs[-1]) == 1:
        raise InputError(
            f"{path}, line {rows[-1][0]}: {configs[-1]} looks like a sum of the rows. Remove it."
        )
    if not 2 <= len(set(configs)) <= _MOST_CONFIGS:
        raise InputError(
            f"{path} has {len(set(configs))} configs, and a comparison needs 2 to {_MOST_CONFIGS}."
        )
    if len({" ".join(name.lower().split()) for name in configs}) < len(set(configs)):
        raise InputError(f"{path} has configs whose names differ only in case or spaces. Spell each one way.")
    return configs, whole[0]


def _number(text: str) -> float:
    """The number in a cell, or 0 if it has none."""
    return float(text.replace(",", "")) if _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text) else 0
