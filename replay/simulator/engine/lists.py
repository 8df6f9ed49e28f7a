"""Circular doubly linked lists over records with `prev` and `next`. An anchor node marks each list's ends."""

from tracefit.replay.core.compiled import inlined
from tracefit.replay.simulator.engine.state import Records


@inlined
def push_back(nodes: Records, anchor: int, node: int) -> None:
    last = nodes[anchor].prev
    nodes[node].prev, nodes[node].next = last, anchor
    nodes[last].next = nodes[anchor].prev = node


@inlined
def push_front(nodes: Records, anchor: int, node: int) -> None:
    first = nodes[anchor].next
    nodes[node].prev, nodes[node].next = anchor, first
    nodes[first].prev = nodes[anchor].next = node


@inlined
def unlink(nodes: Records, node: int) -> None:
    before, after = nodes[node].prev, nodes[node].next
    nodes[before].next, nodes[after].prev = after, before
