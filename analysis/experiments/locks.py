"""The files by which flows that share a store lock each other out."""

import hashlib
from pathlib import Path

from tracefit.analysis.store import Store


def lock_file(store: Store, subject: str) -> Path:
    """The store's lock on `subject`, which may be any text."""
    (store.root / "locks").mkdir(exist_ok=True)
    return store.root / "locks" / hashlib.sha256(subject.encode()).hexdigest()[:16]
