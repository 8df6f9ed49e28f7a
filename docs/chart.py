"""The chart of us beside each peer, drawn from the first table of benchmarks.md."""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

WIDTH, LONGEST, ROW = 760, 470, 66
COLOURS = ("#0072B2", "#8a8f98")
FIGURE = r"([\d.]+)( \S+)"


def beside_peers() -> Iterator[str]:
    page = Path(__file__).with_name("benchmarks.md").read_text(encoding="utf-8").replace("`", "")
    rows = re.findall(rf"^\| ([^|]+) \| {FIGURE} \| ([^|:]+): {FIGURE} \|", page, re.MULTILINE)
    size = f'width="{WIDTH}" height="{ROW * len(rows) + 36}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    yield '<text x="12" y="22" fill="#5a6272">Shorter is better. Each pair has its own scale.</text>'
    for number, (work, ours, our_unit, peer, theirs, their_unit) in enumerate(rows):
        top, most = 50 + ROW * number, max(float(ours), float(theirs))
        yield f'<text x="12" y="{top}" font-weight="bold">{escape(work)}</text>'
        for side, (name, value, unit) in enumerate(
            (("tracefit", ours, our_unit), (peer, theirs, their_unit))
        ):
            y, length = top + 7 + 19 * side, round(LONGEST * float(value) / most)
            yield f'<rect x="12" y="{y}" width="{length}" height="16" fill="{COLOURS[side]}"/>'
            yield f'<text x="{length + 18}" y="{y + 13}">{escape(name)}: {value}{unit}</text>'
    yield "</svg>"
