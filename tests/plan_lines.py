"""Gathers the `vllm serve` lines of every plan that a test makes, for tests/vllm/test_plan_lines.py.

A plan that is made in this process is seen as it is stored, since its test may delete it. One that a child
process made is found in its store when the session ends.
"""

from contextlib import suppress

import polars as pl

from tracefit.replay.deployment.models.finding import find_model

COLUMNS = ("serve_command", "prefill_serve_command", "current_serve_command")
TABLES = ("plan_candidates", "plans")


class PlanLines:
    def __init__(self):
        self.lines, self.models = {}, {}  # by plan

    def add(self, rows):
        """`rows` are from one of `TABLES`."""
        for row in rows.to_dicts():
            if row.get("limited_by") == "start-up":  # the plan itself says that vLLM would not start it
                continue
            self.lines.setdefault(row["plan_id"], set()).update(filter(None, map(row.get, COLUMNS)))
            if row.get("model"):
                self.models[row["plan_id"]] = row["model"]

    def add_stores_under(self, root):
        for file in root.rglob("parts/*/plan*/*.parquet"):
            if file.parent.name.partition(".")[0] in TABLES:
                with suppress(pl.exceptions.PolarsError):  # some tests damage a part on purpose
                    self.add(pl.read_parquet(file))

    def by_model(self):
        """Each model's config.json and lines. A plan that broke off has no model, and printed no line."""
        found = {}
        for plan_id, name in self.models.items():
            entry = found.setdefault(name, {"config": dict(find_model(name).source), "lines": []})
            entry["lines"] = sorted({*entry["lines"], *self.lines[plan_id]})
        return found
