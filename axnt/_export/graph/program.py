"""A whole graph: its loops and branches, and how to walk, rewrite and evaluate it."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from axnt._export.graph import shapes
from axnt._export.graph.node import (
    Node,
    apply,
    broadcast,
    cast,
    make,
    parameter,
    reshape,
    scalar,
    workspace,
)
from axnt._export.graph.numerics import ELEMENTWISE, compute

# Gives what replaces a node, from the replacements of its inputs. None keeps the operation.
Rule = Callable[[Node, list[Node]], Any]
Body = Callable[[list[Node]], Sequence[Node]]

CONTROL = ("loop", "branch")


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A function. Besides its parameters it may use only fixed nodes."""

    parameters: Sequence[Node]
    results: Sequence[Node]


def walk(results: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """All that `results` need, each after its inputs. The inputs of a `stop` node are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(results))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(x, False) for x in reversed(node.inputs) if x not in seen]
    return order


def all_nodes(graph: Graph) -> Iterator[Node]:
    """As `walk`, and through every loop and branch."""
    for node in walk(graph.results):
        yield node
        for inner in node.attrs.get("graphs", ()):
            yield from all_nodes(inner)


def users(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    found = collections.defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            found[x].append(node)
    return found


_BUILDERS: dict[str, Callable[..., Node]] = {
    "reshape": reshape,
    "broadcast": broadcast,
    "cast": cast,
    "transpose": shapes.transpose,
    "slice": shapes.sliced,
    "concat": lambda *parts, axis: shapes.concat(parts, axis),
    "take": shapes.take,
    "put": shapes.put,
}


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """The same operation on other inputs, whose dtypes may have changed together."""
    if all(new is old for new, old in zip(inputs, node.inputs)):
        return node
    if node.op in _BUILDERS:
        return _BUILDERS[node.op](*inputs, **node.attrs)
    if node.op in ELEMENTWISE:
        return apply(node.op, *inputs, **node.attrs)
    follows_input = node.inputs[0].dtype == node.dtype and not node.attrs.get("indices")
    dtype = inputs[0].dtype if follows_input and node.op != "argsort" else node.dtype
    return make(node.op, inputs, node.shape, dtype, **node.attrs)


def inline(graph: Graph, arguments: Sequence[Node], rule: Rule | None = None) -> list[Node]:
    """The results of `graph` for these arguments, with `rule` applied to every operation."""
    space = workspace()
    new: dict[Node, Any] = dict(zip(graph.parameters, arguments, strict=True))
    line = space.line
    for node in walk(graph.results, new.__contains__):
        if node in new:
            continue
        inputs, space.line = [new[x] for x in node.inputs], node.line
        if node.op == "result" and type(inputs[0]) is list:
            result = inputs[0][node.attrs["index"]]
        elif rule is None or (result := rule(node, inputs)) is None:
            is_traced_again = rule is not None and node.op in CONTROL
            result = retrace(node, inputs, rule) if is_traced_again else rebuild(node, inputs)
        if type(result) is Node and result.label is None and not result.fixed:
            result.label = node.label
        new[node] = result
    space.line = line
    return [new[node] for node in graph.results]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    return Graph(graph.parameters, inline(graph, graph.parameters, rule))


def retrace(
    node: Node, inputs: Sequence[Node], rule: Rule | None, dtypes: Sequence[Any] = ()
) -> list[Node]:
    """A loop or a branch, with `rule` applied inside it, and its results in `dtypes` if given."""
    first, second = node.attrs["graphs"]

    def typed(values: Sequence[Node]) -> list[Node]:
        return list(map(cast, values, dtypes) if dtypes else values)

    if node.op == "branch":
        return branch(
            inputs[0],
            lambda _: typed(inline(first, inputs[1:], rule)),
            lambda _: typed(inline(second, inputs[1:], rule)),
        )
    carried, outer = inputs[: len(second.results)], inputs[len(second.results) :]
    return loop(
        lambda carry: inline(first, [*carry, *outer], rule),
        lambda carry: typed(inline(second, [*carry, *outer], rule)),
        typed(carried),
    )


@contextlib.contextmanager
def _inner_scope() -> Iterator[dict[Any, Node]]:
    scopes = workspace().scopes
    scopes.append({})
    try:
        yield scopes[-1]
    finally:
        scopes.pop()


def _control(
    op: str, leading: Sequence[Node], carry: Sequence[Node], bodies: Sequence[Body]
) -> list[Node]:
    """Traces two bodies. What they use from outside becomes an input, after the `leading` ones."""
    with _inner_scope() as scope:
        results = [list(body(list(carry))) for body in bodies]
        inside = {*carry, *scope.values()}
        needed = walk([*results[0], *results[1]], lambda x: x.fixed or x not in inside)
        captured = [x for x in needed if not x.fixed and x not in inside]
        parameters = [*carry, *(parameter(x.shape, x.dtype) for x in captured)]
        graphs = tuple(
            Graph(parameters, inline(Graph([*carry, *captured], each), parameters))
            for each in results
        )
    node = make(op, [*leading, *captured], (), None, graphs=graphs)
    return [make("result", [node], x.shape, x.dtype, index=i) for i, x in enumerate(results[1])]


def branch(condition: Node, if_true: Body, if_false: Body) -> list[Node]:
    """Inputs: the condition, and then the parameters of both arms."""
    if (choice := scalar(condition)) is not None:
        return list((if_true if choice else if_false)([]))
    return _control("branch", [condition], [], [if_true, if_false])


def loop(condition: Body, body: Body, start: Sequence[Node]) -> list[Node]:
    """Inputs: the parameters of both graphs, of which the first are carried."""
    return _control("loop", start, [parameter(x.shape, x.dtype) for x in start], [condition, body])


def evaluate(graph: Graph, arguments: Sequence[np.ndarray]) -> Iterator[tuple[Node, Any]]:
    """Each node's value in turn. One is kept only while it is needed, as weights are large."""
    nodes = walk(graph.results)
    values: dict[Node, Any] = dict(zip(graph.parameters, arguments))
    uses = collections.Counter(x for node in nodes for x in node.inputs)
    for node in nodes:
        if node not in values:
            values[node] = _value(node, [values[x] for x in node.inputs])
        yield node, values[node]
        for x in node.inputs:
            uses[x] -= 1
            if not uses[x]:
                del values[x]


def run(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    wanted = set(graph.results)
    values = {node: value for node, value in evaluate(graph, arguments) if node in wanted}
    return [values[node] for node in graph.results]


def value_of(node: Node) -> np.ndarray:
    """Computes a fixed node."""
    return run(Graph((), [node]), ())[0]


def _value(node: Node, operands: list[Any]) -> Any:
    if node.op in ("constant", "weight"):
        return node.attrs["value"]
    if node.op == "stored":
        return value_of(node.attrs["formula"])
    if node.op == "result":
        return operands[0][node.attrs["index"]]
    if node.op not in CONTROL:
        return compute(node.op, operands, node.attrs, node.dtype)
    first, second = node.attrs["graphs"]
    if node.op == "branch":
        return run(first if operands[0] else second, operands[1:])
    while run(first, operands)[0]:
        operands[: len(second.results)] = run(second, operands)
    return operands
