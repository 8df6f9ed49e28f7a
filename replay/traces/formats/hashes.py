"""How many tokens a log's prefix hashes cover. A wrong size would give a wrong reuse that looks right."""

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.record import Record

_SIZES = [1 << power for power in range(13)]


def block_size(record: Record, prompt: str, hashes: str, usual: int | None) -> int | None:
    """The user's size; else the format's `usual` one, unless the counts of hashes show another."""
    pairs = [
        (int(tokens), len(ids) if isinstance(ids, list) else ids.count(",") + 1)
        for tokens, ids in zip(record.numbers(prompt), record.column(hashes), strict=True)
        if tokens is not None and isinstance(ids, list | str) and ids not in ([], "[]")
    ]
    stated = record.options.hash_block_size

    def share(size: int, *, exact: bool) -> float:
        fits = ((tokens // size if exact else 0) <= count <= -(-tokens // size) for tokens, count in pairs)
        return sum(fits) / len(pairs)

    if not pairs or stated:
        return stated or usual
    fitting = [size for size in _SIZES if share(size, exact=True) > 0.9]
    if len(fitting) == 1 and usual not in fitting:
        return fitting[0]
    if usual and share(usual, exact=False) > 0.9:
        return usual
    raise InputError(
        f"{record.table.name} has {pairs[0][1]} hashes for a prompt of {pairs[0][0]} tokens, and does not "
        "show how many tokens a hash covers. Say it with --hash-block-size."
    )
