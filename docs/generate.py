"""Writes the two reference pages and the chart: `python -m docs.generate`. A test keeps them current."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from docs.chart import beside_peers
from tracefit.analysis.experiments.file import ExperimentFile, sections
from tracefit.analysis.store import catalog, open_store

NOTE = "<!-- Written by `python -m docs.generate`. Edit the comments in {source}, not this page. -->\n"
MACRO_CALLS = {"goodput": "goodput(1, 1)", "cost_at": "cost_at(1)", "trace_drift": "trace_drift('a', 'b')"}


def row(*cells: object) -> str:
    return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"


def schema() -> Iterator[str]:
    known = catalog.definitions()
    views = sorted(name for name, each in known.items() if each.kind == "views")
    yield "# SQL names\n"
    yield NOTE.format(source="analysis/store/sql")
    yield 'To list a view\'s columns in your own store, run `tracefit sql "DESCRIBE run_summary"`.\n'
    yield "These names are public, and the `parts` schema is not. The [guide](sql.md) shows them in use.\n"
    yield row("Name", "What it has")
    yield "|---|---|"
    for name in (*views, *MACRO_CALLS):
        yield row(f"[`{name}`](#{name})", known[name].about)
    with tempfile.TemporaryDirectory() as folder, open_store(folder).connect() as connection:
        for name in (*views, *MACRO_CALLS):
            yield f"\n## {name}\n\n{row('Column', 'Type', 'Meaning')}\n|---|---|---|"
            comments = catalog.column_comments(name)
            for column, kind, *_ in connection.sql(f"DESCRIBE FROM {MACRO_CALLS.get(name, name)}").fetchall():
                yield row(
                    f"`{column}`",
                    kind.lower().replace("timestamp with time zone", "timestamptz"),
                    comments[column],
                )


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None or field.default in ([], {}, ()):
        return ""
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"


def keys() -> Iterator[str]:
    tables = sections()
    yield "# Keys of the experiment file\n"
    yield NOTE.format(source="analysis/experiments/file.py")
    yield "[Experiments](experiments.md) shows them in use.\n\n## At the top\n"
    yield f"{row('Key', 'Meaning')}\n|---|---|"
    for name, field in ExperimentFile.model_fields.items():
        if name not in tables:
            yield row(f"`{name}`", field.description)
    for table, model in tables.items():
        heading = f"[{table}]" if "." in table else table
        yield f"\n## [{heading}]\n\n{row('Key', 'Default', 'Meaning')}\n|---|---|---|"
        for name, field in model.model_fields.items():
            assert field.description, f"{table}.{name} needs a description"
            yield row(f"`{field.alias or name}`", default_of(field), field.description)


def pages() -> dict[Path, str]:
    folder = Path(__file__).parent
    return {
        folder / name: "\n".join(lines) + "\n"
        for name, lines in (("schema.md", schema()), ("keys.md", keys()), ("benchmarks.svg", beside_peers()))
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
