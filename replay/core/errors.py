"""The two ways a command fails. Each message names the cause and the remedy."""


class TracefitError(Exception):
    """A failure that the user can act on; shown without a traceback."""

    exit_status = 1


class InputError(TracefitError):
    """Bad input or usage."""

    exit_status = 2


class RunError(TracefitError):
    """A run could not be made, or what it measured cannot be used."""


def is_interruption(error: BaseException) -> bool:
    """Whether this stands for a signal. DuckDB swallows one within a query, and raises its own error."""
    return isinstance(error, KeyboardInterrupt) or error.args == ("Query interrupted",)
