"""The names of tenants, models and sessions: one spelling for each, and never an API key."""

import re

from tracefit.replay.traces.formats.base import Columns
from tracefit.replay.traces.staging import Staging
from tracefit.replay.traces.vocabulary import plain

_KEY = (
    r"^(?:(?:Bearer|Basic) \S{8}|(?:[sprk]k|gsk|hf|gh[pousr]|github_pat|glpat|xox[a-z]|xai|nvapi|rpa|pplx)"
    r"[-_]\S*\d|sk-\S{16}|(?:AKIA|ASIA|AIza)\w{16}|eyJ[\w-]{8,}\.)"
)
_SHORTEST_KEY = 12
_COLUMN_OF_KEYS = re.compile(r"(key|token|secret|password|authorization)$")


def clean(staging: Staging, columns: Columns) -> list[str]:
    """Normalize the names, and put a digest in the place of each key. Returns notes on it."""
    notes = []
    for column in (name for name in ("tenant", "model", "session") if name in staging.columns):
        is_key = f"strlen(name) >= {_SHORTEST_KEY} AND regexp_matches(name, '{_KEY}')"
        if any(_COLUMN_OF_KEYS.search(plain(path)) for path in columns.get(column, "").split("|")):
            is_key = "true"
        names = f"SELECT {'' if column == 'session' else 'DISTINCT'} {column} AS name FROM staged"
        staging.run(
            f"CREATE OR REPLACE TABLE renamed AS SELECT DISTINCT name, {is_key} AS is_key FROM ({names}) "
            f"WHERE name IS NOT NULL AND ({is_key} OR name <> nfc_normalize(name))"
        )
        changed, keys = staging.one("SELECT count(*), count(*) FILTER (is_key) FROM renamed")
        if changed:
            stored = "if(is_key, 'key-' || sha256(name)[:12], nfc_normalize(name))"
            staging.run(f"UPDATE staged SET {column} = {stored} FROM renamed WHERE {column} = name")
        if keys:
            notes.append(
                f"{keys:,} of the log's {column} names are API keys. Each is stored as key- and the first 12 "
                "digits of its SHA-256."
            )
    return notes
