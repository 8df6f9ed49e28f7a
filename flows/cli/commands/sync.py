"""`tracefit sync`."""

from dataclasses import asdict

from tracefit.flows.cli.app import COMMON, STORE, Common, app
from tracefit.flows.cli.output import print_json, say


@app.command(group=STORE)
def sync(url: str | None = None, /, *, pull: bool = False, common: Common = COMMON) -> int:
    """Exchange changes with a store on object storage, which other machines may sync with too.

    Example: `tracefit sync s3://bucket/tracefit`

    Parameters
    ----------
    url
        s3://, gs:// or az://BUCKET/PREFIX, or a shared folder. Default: the last one.
    pull
        Only fetch. It needs no right to write there.
    """
    from tracefit.analysis.store import syncing

    done = syncing.sync(common.open(create=bool(url)), url, push=not pull)
    if common.json:
        print_json(asdict(done))
    elif done.snapshot:
        say(f"{done.remote}, snapshot {done.snapshot}: {done.received:,} parts received, {done.sent:,} sent.")
    else:
        say(f"Nothing to sync: this store is empty, and there is none at {done.remote}.")
    return int(done.lost > 0)
