"""Exports a flat jaxpr with `jax.export`, and reads the StableHLO module into a graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.mlir
from jax.extend import source_info_util
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir

from axnt._export.graph import shapes
from axnt._export.graph.node import BOOL, Node, broadcast, equal, reshape, workspace
from axnt._export.graph.program import branch, loop
from axnt._export.inlining import equations
from axnt._export.reading import indexing, windows
from axnt._export.reading.complex import Complex, Value, each_part
from axnt._export.reading.operations import (
    ELEMENTWISE,
    ON_BOOLS,
    OPERATIONS,
    elementwise,
    ints,
    padding,
)
from axnt._export.reading.rewrites import CALL_TARGET, Rewriter
from axnt._export.refusals import NEEDS_FIXED_SIZE, Line, refuse
from axnt._tracing.jax_internals import Jaxpr


def _parts(values: Sequence[Value]) -> list[Node]:
    return [part for x in values for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def _joined(parts: Sequence[Node], like: Sequence[Any]) -> list[Value]:
    """Undoes `_parts`, for MLIR values of the same types."""
    rest = iter(parts)
    return [
        Complex(next(rest), next(rest)) if "complex" in str(x.type) else next(rest) for x in like
    ]


def _combiner(region: Any, x: Value) -> str | None:
    """The one operation that a reduction or a scatter applies, if it is that simple."""
    block = region.blocks[0]
    *body, end = (each.operation for each in block.operations)
    if not body:
        return "set" if list(end.operands) == [block.arguments[1]] else None
    name = ELEMENTWISE.get(body[0].name.removeprefix("stablehlo."), "")
    if len(body) > 1 or list(body[0].operands) != list(block.arguments):
        return None
    if isinstance(x, Complex):
        return name if name in ("add", "sub") else None
    name = ON_BOOLS.get(name, name) if x.dtype == BOOL else name
    return name if name in ("add", "sub", "mul", "max", "min", "and", "or") else None


class _Reader:
    def __init__(self, module: Any) -> None:
        operations = (each.operation for each in module.body.operations)
        self.functions = {op.attributes["sym_name"].value: op for op in operations}
        self.values: dict[Any, Value] = {}
        self.caller: Line | None = None

    def region(self, region: Any, arguments: Sequence[Value]) -> list[Any]:
        block, space = region.blocks[0], workspace()
        self.values.update(zip(block.arguments, arguments, strict=True))
        *body, end = (each.operation for each in block.operations)
        line = space.line
        for op in body:
            space.line = Line(op.location, self.caller)
            try:
                results = self.operation(op, [self.values[x] for x in op.operands])
            except (jax.errors.InconclusiveDimensionOperation, TypeError) as error:
                if "?" not in str([x.type for x in (*op.operands, *op.results)]):
                    raise
                raise refuse(space.line.operation, space.line, NEEDS_FIXED_SIZE) from error
            self.values.update(zip(op.results, results if type(results) is list else [results]))
        space.line = line
        return [self.values[x] for x in end.operands]

    def operation(self, op: Any, operands: list[Any]) -> Any:
        name = op.name.partition(".")[2]
        if name in ELEMENTWISE:
            return elementwise(ELEMENTWISE[name], *operands)
        if name in OPERATIONS:
            return OPERATIONS[name](op, *operands)
        if read := getattr(self, f"read_{name}", None):
            return read(op, operands)
        raise refuse(workspace().line.operation, workspace().line)

    def call(self, name: str, arguments: Sequence[Value]) -> list[Any]:
        outer, self.caller = self.caller, workspace().line
        results = self.region(self.functions[name].regions[0], arguments)
        self.caller = outer
        return results

    def read_call(self, op: Any, operands: list[Value]) -> list[Value]:
        return self.call(op.attributes["callee"].value, operands)

    def read_composite(self, op: Any, operands: list[Value]) -> list[Value]:
        return self.call(op.attributes["decomposition"].value, operands)

    def read_while(self, op: Any, operands: list[Value]) -> list[Value]:
        def run(region: Any, carry: list[Node]) -> list[Node]:
            return _parts(self.region(region, _joined(carry, op.results)))

        condition, body = (functools.partial(run, region) for region in op.regions)
        return _joined(loop(condition, body, _parts(operands)), op.results)

    def read_case(self, op: Any, operands: list[Any]) -> list[Value]:
        def choose(arm: int, _: Any) -> list[Node]:
            def this(_: Any) -> list[Node]:
                return _parts(self.region(op.regions[arm], []))

            if arm == len(op.regions) - 1:
                return this(None)
            return branch(equal(operands[0], arm), this, functools.partial(choose, arm + 1))

        return _joined(choose(0, None), op.results)

    def fold(self, region: Any, xs: list[Value], starts: list[Value], axis: int) -> list[Value]:
        """Reduces one axis to size 1 with any function, by halving it."""

        def part(values: list[Value], start: int, stop: int, step: int) -> list[Value]:
            return [each_part(lambda p: shapes.cut(p, axis, start, stop, step), x) for x in values]

        while (size := xs[0].shape[axis]) > 1:
            pairs = self.region(region, part(xs, 0, size - 1, 2) + part(xs, 1, size, 2))
            odd = part(xs, size - size % 2, size, 1)
            xs = [each_part(lambda *p: shapes.concat(p, axis), *both) for both in zip(pairs, odd)]
        shape = shapes.resized(xs[0].shape, axis, 1)
        starts = _each(lambda part: broadcast(part, shape), starts)
        return self.region(region, starts + xs) if size else starts

    def read_reduce(self, op: Any, operands: list[Value]) -> list[Value]:
        xs, starts = operands[: len(op.results)], operands[len(op.results) :]
        axes, shape = ints(op, "dimensions"), xs[0].shape
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        outline = [shape[axis] for axis in kept]
        if (kind := _combiner(op.regions[0], xs[0])) not in (None, "set", "sub"):
            reduced = each_part(lambda part: shapes.reduce(part, kind, axes), xs[0])
            xs = [elementwise(kind, reduced, starts[0])]
        else:
            rows = (*outline, math.prod(shape[axis] for axis in axes))
            xs = _each(lambda part: reshape(shapes.transpose(part, [*kept, *axes]), rows), xs)
            xs = self.fold(op.regions[0], xs, starts, len(kept))
        return _each(lambda part: reshape(part, outline), xs)

    def read_reduce_window(self, op: Any, operands: list[Value]) -> list[Value]:
        starts, ones = operands[len(op.results) :], [1] * len(operands[0].shape)
        names = "window_dimensions", "window_strides", "window_dilations", "base_dilations"
        window, strides, gaps, spacing = (ints(op, name, ones) for name in names)

        def padded(x: Node, start: Node) -> Node:
            for axis, gap in enumerate(spacing):
                x = shapes.spread(x, start, axis, gap - 1)
            return shapes.pad(x, start, padding(op, x.ndim))

        xs = [each_part(padded, x, start) for x, start in zip(operands, starts)]
        if (kind := _combiner(op.regions[0], xs[0])) not in (None, "set", "sub"):
            pooled = each_part(lambda x: windows.pool(x, kind, window, strides, gaps), xs[0])
            return [elementwise(kind, pooled, starts[0])]
        for axis, sizes in enumerate(zip(window, strides, gaps)):
            xs = _each(lambda x: windows.windows(x, axis, *sizes), xs)  # noqa: B023
            xs = self.fold(op.regions[0], xs, starts, axis + 1)
            xs = _each(lambda x: reshape(x, shapes.resized(x.shape, axis + 1)), xs)  # noqa: B023
        return xs

    def read_scatter(self, op: Any, operands: list[Any]) -> Value:
        x, indices, updates, *others = operands
        mode = _combiner(op.regions[0], x)
        if mode is None or others:
            advice = "Gather the elements, change them, and write them back with `.at[].set`."
            raise refuse(workspace().line.operation, workspace().line, advice)
        if mode == "sub":
            mode, updates = "add", elementwise("neg", updates)
        dims = hlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        return each_part(lambda a, b: indexing.scatter(a, indices, b, dims, mode), x, updates)


def _each(fn: Callable[[Node], Node], values: Sequence[Value]) -> list[Value]:
    return [each_part(fn, x) for x in values]


def read(jaxpr: Jaxpr, arguments: Sequence[Value]) -> list[Value]:
    """The results of `jaxpr` as nodes. Weights are arguments, so MLIR never holds them."""
    step = jax.jit(lambda *args: Rewriter.run(jaxpr, args)[0], keep_unused=True)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in jaxpr.in_avals]
    ours = [jax.export.DisabledSafetyCheck.custom_call(CALL_TARGET)]
    # For a TPU JAX spells everything out in 32 bits. For a CPU it calls libraries, and uses 64.
    try:
        exported = jax.export.export(step, platforms=["tpu"], disabled_checks=ours)(*types)
    except NotImplementedError as error:
        eqn = next((x for x in equations(jaxpr) if f"'{x.primitive}'" in str(error)), None)
        if eqn is None:
            raise
        advice = (
            "JAX has no portable form of it. Write it with `jax.numpy`, or compute it in the app."
        )
        raise refuse(
            str(eqn.primitive), source_info_util.summarize(eqn.source_info), advice
        ) from error
    context = mlir.make_ir_context()
    module = jax.extend.mlir.deserialize_portable_artifact(exported.mlir_module_serialized, context)
    with context:
        return _Reader(module).call("main", arguments)
