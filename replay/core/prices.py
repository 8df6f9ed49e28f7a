"""Price × time."""

from typing import TYPE_CHECKING, overload

if TYPE_CHECKING:
    import polars as pl

HOURS_A_MONTH = 730


@overload
def usd(price_per_hour: float, seconds: float) -> float: ...
@overload
def usd(price_per_hour: "pl.Expr", seconds: "pl.Expr | float") -> "pl.Expr": ...
def usd(price_per_hour: "pl.Expr | float", seconds: "pl.Expr | float") -> "pl.Expr | float":
    """What this much time costs."""
    return price_per_hour / 3600 * seconds


def monthly(price_per_hour: float | None) -> float | None:
    return None if price_per_hour is None else round(price_per_hour * HOURS_A_MONTH, 2)


def seconds_bought(dollars: float, price_per_hour: float) -> float:
    """How long this much money lasts."""
    return dollars / usd(price_per_hour, 1)
