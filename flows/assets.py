"""Traces and experiments as Prefect's assets, so that it can show what came from what."""

import hashlib
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from prefect.assets import Asset, AssetProperties


def asset(store: Path, kind: Literal["trace", "experiment"], name: str) -> Asset:
    """An asset's key may hold few characters, so a name that has others is told apart by a digest."""
    plain = quote(name, safe="").replace("%", "-")[:200]
    digest = hashlib.sha256(f"{store} {name if plain != name else ''}".encode()).hexdigest()[:8]
    return Asset(
        key=f"tracefit://{digest}/{kind}s/{plain}", properties=AssetProperties(name=f"{kind} {name}")
    )
