"""The time from which a flow counts back `since` and `until`."""

from datetime import UTC, datetime
from uuid import UUID

from prefect import get_client, runtime


def scheduled_time() -> datetime:
    """When the outermost flow run was meant to start. A subflow's own time is merely when it was called."""
    expected = runtime.flow_run.scheduled_start_time
    if runtime.flow_run.parent_flow_run_id:
        with get_client(sync_client=True) as client:
            expected = client.read_flow_run(UUID(runtime.flow_run.root_flow_run_id)).expected_start_time
    return datetime.fromtimestamp(
        expected.timestamp(), UTC
    )  # Prefect's own type loses its zone in arithmetic
