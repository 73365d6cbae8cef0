"""Unrolls short loops, since a loop keeps a model off the GPU and the Neural Engine."""

from collections.abc import Sequence
from typing import Any

from axnt._export.graph.node import Node, known
from axnt._export.graph.program import Graph, inline, loop, rewrite, run, walk

_MOST_TURNS = 32
_MOST_NODES = 8192


def _turns(condition: Graph, body: Graph, inputs: Sequence[Node]) -> int | None:
    """How often the loop runs, if that is known at export and no more than the limit."""
    following = dict(zip(body.parameters, body.results))
    counters: list[Node] = []
    while True:
        needed = walk([*condition.results, *(following.get(x, x) for x in counters)])
        found = [x for x in needed if x.op == "parameter"]
        if len(found) == len(counters):
            break
        counters = found
    starts = dict(zip(body.parameters, inputs))
    values: list[Any] = [known(starts[x]) for x in counters]
    if any(value is None for value in values) or any(x.op == "loop" for x in needed):
        return None
    for turn in range(_MOST_TURNS + 1):
        if not run(Graph(counters, condition.results), values)[0]:
            return turn
        values = run(Graph(counters, [following.get(x, x) for x in counters]), values)
    return None


def _simplify(node: Node, inputs: list[Node]) -> list[Node] | None:
    if node.op != "loop":
        return None
    condition, body = node.attrs["graphs"]
    count = len(body.results)
    turns = _turns(condition, body, inputs)
    if turns is not None and turns * _unrolled_size(body) <= _MOST_NODES:
        for _ in range(turns):
            inputs[:count] = inline(body, inputs, _simplify)
        return inputs[:count]
    # JAX carries what a loop only reads, which would hide that a weight is one.
    changing = [i for i in range(count) if body.results[i] is not body.parameters[i]]

    def arguments(carry: Sequence[Node]) -> list[Node]:
        carried = dict(zip(changing, carry))
        return [carried.get(i, x) for i, x in enumerate(inputs)]

    step = Graph(body.parameters, [body.results[i] for i in changing])
    results = loop(
        lambda carry: inline(condition, arguments(carry), _simplify),
        lambda carry: inline(step, arguments(carry), _simplify),
        [inputs[i] for i in changing],
    )
    return arguments(results)[:count]


def _unrolled_size(body: Graph) -> int:
    """A bound on the nodes of one turn, should the loops inside it be unrolled too."""
    size = 0
    for node in walk(body.results):
        if node.op == "loop":
            condition, inner = node.attrs["graphs"]
            size += (_turns(condition, inner, node.inputs) or 1) * _unrolled_size(inner)
        else:
            size += (not node.fixed) + sum(map(_unrolled_size, node.attrs.get("graphs", ())))
    return size


def simplify_loops(graph: Graph) -> Graph:
    return rewrite(graph, _simplify)
