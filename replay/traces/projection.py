"""Getting only the wanted fields out of a table, nested ones included, with the least parsing."""

from collections.abc import Collection, Mapping
from typing import Any

from tracefit.replay.traces.table import Table, identifier, literal

Keys = tuple[str, ...]


def select_fields(
    table: Table, names: Mapping[Keys, str], sampled: Mapping[Keys, list[Any]], numbers: Collection[str]
) -> str:
    """A query with each field as text under its name, beside the columns c0, c1, ... that hold them.

    The fields in `numbers` also come as a DOUBLE, under their name plus `_number`.
    """
    types: dict[str, str] = {}
    parsed, chosen = ["*"], ["*"]
    for index, column in enumerate(dict.fromkeys(keys[0] for keys in names)):
        own = names.get((column,))
        nested = {keys: name for keys, name in names.items() if keys[0] == column and len(keys) > 1}
        types[column] = "DOUBLE" if own in numbers else "VARCHAR"
        if own:
            chosen.append(
                f"c{index}::VARCHAR AS {own}" + (f", c{index} AS {own}_number" if own in numbers else "")
            )
        if not nested:
            continue
        if not table.fixed_columns and (struct := _struct((column,), [*names], sampled)):
            types[column] = struct
            chosen += [
                f"c{index}.{'.'.join(map(identifier, keys[1:]))} AS {name}" for keys, name in nested.items()
            ]
        else:  # JSON inside text: one call, so that it is parsed once
            pointers = ", ".join(literal(pointer(keys[1:])) for keys in nested)
            parsed.append(f"try(json_extract_string(c{index}::VARCHAR, [{pointers}])) AS j{index}")
            chosen += [f"j{index}[{place}] AS {name}" for place, name in enumerate(nested.values(), 1)]
    return f"SELECT {', '.join(chosen)} FROM (SELECT {', '.join(parsed)} FROM ({table.scan(types)}))"


def _struct(path: Keys, wanted: list[Keys], sampled: Mapping[Keys, list[Any]]) -> str | None:
    """The type of the wanted fields under `path`, if the sample shows plain objects all the way to them."""
    children = list(dict.fromkeys(k[len(path)] for k in wanted if k[: len(path)] == path and k != path))
    if not children:
        return "VARCHAR"
    distinct = len({child.lower() for child in children}) == len(children)  # SQL's names ignore case
    objects = all(isinstance(value, dict) for value in sampled.get(path, []))
    if (
        path in wanted
        or not distinct
        or not objects
        or any(child.isdigit() or not child for child in children)
    ):
        return None
    members = [_struct((*path, child), wanted, sampled) for child in children]
    if None in members:
        return None
    return (
        f"STRUCT({', '.join(f'{identifier(c)} {kind}' for c, kind in zip(children, members, strict=True))})"
    )


def pointer(keys: Keys) -> str:
    """The path as a JSON pointer."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
