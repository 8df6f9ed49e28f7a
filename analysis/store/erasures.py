"""An erasure: a tenant's requests, or those from before a date. It syncs as a row of `parts.deletions`.

The row must not name the tenant, so it has a salted digest and the length, by which any store finds the name.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import lru_cache

from tracefit.analysis.store.deletions import ids_of, recorded
from tracefit.analysis.store.store import Store
from tracefit.replay.core.sql import among
from tracefit.replay.traces.staging import ERASED, Staging

_SHORTEST_WORD = 4  # a shorter name, or a number, is more often something else than the tenant
_NAMES_FOLLOW = re.compile(r"(tenant|class|team)\w*[= ]['\"]?([^ ]*,)?$")


@dataclass(frozen=True)
class Erasure:
    at: str  # when it was asked for, which is also the salt
    tenant_digest: str | None = None
    tenant_length: int = 0
    before_us: int | None = None
    trace: str | None = None  # None for every trace

    @classmethod
    def of(cls, at: datetime, tenant: str | None, before: datetime | None, trace: str | None) -> "Erasure":
        digest = None if tenant is None else _digest(at.isoformat(), tenant)
        return cls(
            at.isoformat(), digest, len(tenant or ""), _microseconds(before) if before else None, trace
        )

    @property
    def id(self) -> str:
        return json.dumps(asdict(self))

    @property
    def made_at(self) -> datetime:
        return datetime.fromisoformat(self.at)

    @property
    def takes_the_name(self) -> bool:
        """Whether all of a tenant goes, so that no text may name it."""
        return bool(self.tenant_digest) and self.before_us is None

    def is_of(self, tenant: str | None) -> bool:
        return (
            len(name := tenant or "") == self.tenant_length and _digest(self.at, name) == self.tenant_digest
        )

    def covers(self, trace: str | None) -> bool:
        return self.trace in (None, trace)

    def names_in(self, tenants: Iterable[str | None]) -> str:
        """SQL for the tenant's rows, among rows with these tenants."""
        return among("tenant", [name for name in tenants if self.is_of(name)])

    def condition(self, tenants: Iterable[str | None], *, dated: bool) -> str:
        """SQL for the requests that go, among rows with these tenants."""
        tests = [self.names_in(tenants)] if self.tenant_digest else []
        if self.before_us is not None:
            tests.append(f"t_us < {self.before_us}" if dated else "false")
        return f"coalesce({' AND '.join(tests)}, false)"


def _microseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6)


@lru_cache(1 << 16)
def _digest(salt: str, name: str) -> str:
    return hashlib.sha256(f"{salt} {name}".encode(errors="replace")).hexdigest()


def erasures_of(store: Store) -> list[Erasure]:
    """Every erasure that the store has carried out, oldest first."""
    return [Erasure(**json.loads(each)) for each in sorted(ids_of("erasure", recorded(store)))]


def without_names(text: str, erasures: Sequence[Erasure], *, is_path: bool = False) -> str:
    """The text, with a placeholder where it names an erased tenant. In a path, - and _ part words."""
    letter = r"[^\W_]" if is_path else r"[\w-]"
    for erasure in (each for each in erasures if each.takes_the_name):
        size = erasure.tenant_length
        words = re.finditer(f"(?<!{letter})(?=(.{{{size}}})(?!{letter}))", text, re.DOTALL)
        for start, name in [(word.start(), word[1]) for word in words if erasure.is_of(word[1])][::-1]:
            distinct = size >= _SHORTEST_WORD and not name.isdigit()
            if distinct or name == text or _NAMES_FOLLOW.search(text[:start]):
                text = f"{text[:start]}erased-{(erasure.tenant_digest or '')[:8]}{text[start + size :]}"
    return text


def binding_on(store: Store, trace: str) -> list[Erasure]:
    """The erasures that hold for logs that are read into a trace. A date binds only traces that it met."""
    if not (found := [each for each in erasures_of(store) if each.covers(trace)]):
        return []
    begun = store.query("SELECT min(stored_at) FROM parts.traces WHERE trace = ?", [trace]).item()
    return [each for each in found if each.tenant_digest or (begun and begun < each.made_at)]


def keep_out(erasures: Sequence[Erasure], staging: Staging, dated: bool) -> None:
    """Skip erased requests that the logs still have. A tenant's later ones are load, and lose their names."""
    tenants = []
    if any(each.tenant_digest for each in erasures) and "tenant" in staging.columns:
        tenants = [name for (name,) in staging.db.sql("SELECT DISTINCT tenant FROM staged").fetchall()]
    binding = [each for each in erasures if not each.tenant_digest or any(map(each.is_of, tenants))]
    for erasure in (each for each in binding if each.takes_the_name and dated):
        hidden = "".join(
            f", {name} = md5({name})" for name in ("session", "log_id") if name in staging.columns
        )
        staging.run(
            f"UPDATE staged SET tenant = NULL{hidden} WHERE {erasure.condition(tenants, dated=dated)} "
            f"AND t_us >= {_microseconds(erasure.made_at)}"
        )
    if binding:
        staging.leave_out(" OR ".join(each.condition(tenants, dated=dated) for each in binding), ERASED)
