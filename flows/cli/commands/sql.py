"""`tracefit sql`."""

import sys

from tracefit.flows.cli.app import ANSWER, COMMON, Common, app
from tracefit.flows.cli.output import print_json, print_table
from tracefit.replay.core.errors import InputError

_TABLE_ROWS = 1000


@app.command(group=ANSWER)
def sql(query: str, /, *, csv: bool = False, common: Common = COMMON) -> None:
    """Run SQL on the store. `SHOW TABLES` lists the views.

    Example: `tracefit sql "SELECT config, avg(ttft_p95_ms) FROM run_summary GROUP BY config"`

    Parameters
    ----------
    query
        A DuckDB query.
    csv
        Print CSV that is safe to open in a spreadsheet.
    """
    import logging

    from tracefit.analysis.store.query import ask, write_csv

    if csv and common.json:
        raise InputError("--csv and --json each choose the output: keep one.")
    rows = ask(common.open(create=False), query, limit=None if csv or common.json else _TABLE_ROWS + 1)
    if csv:
        write_csv(rows.schema, rows.to_batches(), sys.stdout)
    elif common.json:
        print_json(rows.to_pylist())
    else:
        print_table(rows.column_names, zip(*(c.to_pylist() for c in rows[:_TABLE_ROWS].columns), strict=True))
        if len(rows) > _TABLE_ROWS:
            logging.getLogger(__name__).warning(
                "Only %s rows are shown. --csv or --json gives all.", _TABLE_ROWS
            )
