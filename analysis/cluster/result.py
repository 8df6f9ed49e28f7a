"""A cluster's plan, which is the stored plans of its models, as data and in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tracefit.analysis.document.model import Document, KeyFigure, Section, Table, counted, dollars, share
from tracefit.analysis.document.result import Result, printable, to_text
from tracefit.analysis.planning.document import NOT_SHOWN, commands_of, gpu_words, gpus_of
from tracefit.analysis.planning.record import ClusterShare, Plan, StockRow
from tracefit.analysis.store import Store
from tracefit.replay.core.diagnostic import Diagnostic, as_diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.diagnostics import OTHER_MODELS

_OF_THE_FLEET = (
    "gpu", "replicas", "routing", "slo_attainment",
    "serve_command", "prefill_replicas", "prefill_serve_command",
)  # fmt: skip


def _share(plan: Plan) -> ClusterShare:
    assert plan.cluster
    return plan.cluster


@dataclass(frozen=True)
class ClusterResult(Result):
    plan_id: str
    plans: list[Plan]  # in the order of the models file

    @classmethod
    def load(cls, store: Store, cluster_id: str) -> "ClusterResult":
        ids = store.query("SELECT plan_id FROM plans WHERE cluster_id = ? ORDER BY made_at", [cluster_id])
        plans = [Plan.load(store, each) for each in ids["plan_id"]]
        if not plans or len(plans) != _share(plans[0]).cluster_models:
            raise InputError(f"The store lacks plans of the models of {cluster_id}. Plan the cluster again.")
        return cls(cluster_id, plans)

    @property
    def stock(self) -> list[StockRow]:
        return _share(self.plans[0]).cluster_stock

    @property
    def hosted(self) -> list[Plan]:
        return [plan for plan in self.plans if _share(plan).cluster_hosted]

    @property
    def _unserved(self) -> list[str]:
        shares = map(_share, self.plans)
        return [each.cluster_model for each in shares if each.cluster_usd_per_month is None]

    @property
    def problem(self) -> str | None:
        """Why the plan cannot be carried out as it is."""
        if self._unserved:
            return f"No fleet meets the SLO of {', '.join(self._unserved)}"
        if short := [gpu_words(each["short"], each["gpu"]) for each in self.stock if each["short"]]:
            return (
                f"The stock is too small: the cheapest purchase that would do is {' and '.join(short)} more"
            )
        return None

    @property
    def _usd_per_month(self) -> float:
        return round(sum(_share(plan).cluster_usd_per_month or 0 for plan in self.plans), 2)

    @property
    def warnings(self) -> list[str]:
        """One that is not about every model names those that it is about."""
        models: dict[Diagnostic, list[str]] = {}
        for plan in self.plans:
            for each in map(as_diagnostic, plan.warnings):
                models.setdefault(each, []).append(_share(plan).cluster_model)
        return [
            each
            if len(names) == len(self.plans)
            else Diagnostic(
                f"{', '.join(names)}: {each}",
                each.code,
                each.severity,
                each.remedy,
                each.values | {"models": ", ".join(names)},
            )
            for each, names in models.items()
            if each.code != OTHER_MODELS.code
        ]

    def as_json(self) -> dict[str, Any]:
        whole = _share(self.plans[0])
        return {
            "plan_id": self.plan_id,
            "trace": self.plans[0].trace,
            "source": "simulated",
            "problem": self.problem,
            "usd_per_month": None if self.problem else self._usd_per_month,
            "usd_per_month_with_purchase": self._usd_per_month
            if self.problem and not self._unserved
            else None,
            "sharing_saves_usd_per_month": whole.cluster_sharing_saves,
            "requests_left_out": whole.cluster_left_out,
            "models": [*map(_row, self.plans)],
            "stock": self.stock,
            "warnings": self.warnings,
        }

    def document(self) -> Document:
        first, usd = self.plans[0], self._usd_per_month
        rows = [
            (
                _share(plan).cluster_model,
                plan.best.setup if hosted else "no fleet meets the SLO" if cost is None else "its API",
                plan.best.replicas if hosted else None,
                plan.best.gpu_count if hosted else None,
                None if cost is None else dollars(cost),
            )
            for plan in self.plans
            for hosted, cost in [(_share(plan).cluster_hosted, _share(plan).cluster_usd_per_month)]
        ]
        gpus = " and ".join(gpu_words(each["used"], each["gpu"]) for each in self.stock)
        decision = "Leave every model on its API"
        if self.hosted:
            decision = f"Run {counted(len(self.hosted), 'model')} on {gpus}"
            on_api = len(self.plans) - len(self.hosted)
            decision += f", and leave {on_api:,} on an API" if on_api else ""
        note = "without the models that have no fleet" if self._unserved else "with that purchase"
        return Document(
            f"{counted(len(self.plans), 'model')} for {first.trace} · {self.plan_id}",
            f"{self.problem}." if self.problem else f"{decision}, at {dollars(usd)} a month.",
            "simulated",
            first.made_at,
            caution="Not verified on a server",
            key_figures=[
                KeyFigure("A month", dollars(usd), note if self.problem else self._against_today()),
                KeyFigure("A year", dollars(12 * usd), "at the same prices"),
            ],
            evidence=[*self._evidence()],
            table=Table(("model", "served by", "replicas", "GPUs", "a month"), rows),
            trust=[
                "Each fleet meets its SLO in every hour, at the slow end of the simulator's range.",
                "A kind of GPU's bill is split among the models by the GPUs that they use.",
            ],
            warnings=self.warnings,
            limits=NOT_SHOWN,
            sections=[*self._stock_section(), *map(_model_section, self.plans)],
        )

    def __str__(self) -> str:
        steps = [f"Each model is on the page: tracefit report {self.plan_id}"]
        if self.hosted and not self.problem:
            steps.append(f"To write its Kubernetes YAML: tracefit manifests {self.plan_id} --out deploy")
        return "\n".join([to_text(self.document(), whole=False), "", *map(printable, steps)])

    def _against_today(self) -> str:
        costs = [
            plan.current.current_usd_per_month if plan.current else _share(plan).cluster_api_usd_per_month
            for plan in self.plans
        ]
        if None in costs or not any(plan.current for plan in self.plans):
            return "for all the models"
        return f"against {dollars(sum(filter(None, costs)))} for today's fleets, each priced alone"

    def _evidence(self) -> Iterator[str]:
        whole = _share(self.plans[0])
        for each in (each for each in self.stock if each["short"]):
            yield (
                f"It needs {gpu_words(each['owned'] + each['rented'], each['gpu'])} in whole nodes, and "
                f"{each['available']:,} are available."
            )
        yield from (
            f"{_share(plan).cluster_model}: {plan.answers[0]}"
            for plan in self.plans
            if _share(plan).cluster_model in self._unserved
        )
        if saves := whole.cluster_sharing_saves:
            yield (
                f"The models peak in different hours. Sharing GPUs between them by the hour would save "
                f"{dollars(saves)} a month, and needs autoscaling."
            )
        elif saves is not None:
            yield "Sharing GPUs between the models by the hour would not lower the bill."
        if owned := sum(each["owned"] for each in self.stock):
            yield f"It uses {counted(owned, 'GPU')} of your own, at the GPU file's owned_price_per_hour."
        if whole.cluster_left_out:
            yield f"{counted(whole.cluster_left_out, 'request')} for models with no table are left out."

    def _stock_section(self) -> Iterator[Section]:
        names = ("gpu", "used", "owned", "rented", "available")
        rows = [
            (*(dict(each)[name] for name in names), dollars(each["usd_per_month"])) for each in self.stock
        ]
        if rows:
            yield Section("The GPUs", tables=[Table(("GPU", *names[1:], "a month"), rows)])


def _row(plan: Plan) -> dict[str, Any]:
    own, best = _share(plan), plan.best
    fleet = {name: getattr(best, name) if own.cluster_hosted else None for name in _OF_THE_FLEET}
    return {
        "name": own.cluster_model,
        **fleet,
        "replicas": fleet["replicas"] or 0,
        "gpus": best.gpu_count if own.cluster_hosted else 0,
        "on_api": not own.cluster_hosted and own.cluster_usd_per_month is not None,
        "usd_per_month": own.cluster_usd_per_month,
        "api_usd_per_month": own.cluster_api_usd_per_month,
        "model": plan.model,
        "log_names": own.cluster_log_names,
        "plan_id": plan.plan_id,
    }


def _model_section(plan: Plan) -> Section:
    own, best = _share(plan), plan.best
    lines = [f"{plan.model} serves {', '.join(own.cluster_log_names)}. Its SLO is {plan.slo.words}."]
    if own.cluster_hosted and plan.whole_log:
        lines.append(
            f"It takes {gpus_of(best)}. {share(plan.whole_log.whole_slo_attainment)} of its requests "
            f"meet the SLO, and {share(plan.whole_log.worst_hour_attainment)} in the worst hour."
        )
    elif plan.candidates:
        lines.append(
            f"Hosted alone, it would take {gpus_of(best)}, at {dollars(best.usd_per_month)} a month."
        )
    if own.cluster_api_usd_per_month is not None:
        lines.append(f"Its API costs {dollars(own.cluster_api_usd_per_month)} a month.")
    if today := plan.current:
        verb = "meets" if today.current_meets_slo else "misses"
        lines.append(
            f"Today's fleet of {gpu_words(today.current_gpu_count, today.current_gpu)} {verb} the SLO."
        )
    lines.append(f"Its other candidates are on its own page: tracefit report {plan.plan_id}")
    return Section(own.cluster_model, lines, commands=[commands_of(best)] if own.cluster_hosted else ())
