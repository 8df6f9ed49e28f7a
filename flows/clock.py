"""The time from which a flow counts back `since` and `until`."""

from datetime import UTC, datetime

from prefect import runtime


def scheduled_time() -> datetime:
    """When this flow run was meant to start. Prefect's own type loses its zone in arithmetic."""
    return datetime.fromtimestamp(runtime.flow_run.scheduled_start_time.timestamp(), UTC)
