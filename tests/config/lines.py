"""Seeded configs of every kind of flag in the table, for the tests of printing and of vLLM's own parser."""

from hypothesis import strategies as st

from tracefit.replay.deployment.flags import table

_TEXT = st.text("ab Z9_-./:'\"$\\{}=#;|é\n", min_size=1, max_size=12)
_WORD = st.text("abZ9_./", min_size=1, max_size=6)
_JSON = st.dictionaries(
    _WORD, st.integers(-5, 5) | st.booleans() | _TEXT | st.lists(_WORD, max_size=2), max_size=3
)
_VALUES = {
    "switch": st.booleans(),
    "nothing": st.just(True),
    "integer": st.integers(1, 4096),
    "size": st.integers(1, 10**6) | st.sampled_from(["8k", "32K"]),
    "number": st.floats(0.01, 1) | st.integers(1, 9),
    "text": _TEXT,
    "list": _WORD | st.lists(_WORD, min_size=2, max_size=3),
    "repeated": st.lists(_WORD, min_size=1, max_size=3),
    "json": _JSON,
}
NAMES = [name for name, row in table().items() if not row.secret and name not in ("model", "config")]


def configs(names=NAMES, values=None):
    def with_values(chosen):
        return st.fixed_dictionaries({n: (values or {}).get(n, _VALUES[table()[n].takes]) for n in chosen})

    return st.lists(st.sampled_from(names), max_size=8, unique=True).flatmap(with_values)


texts = _TEXT
