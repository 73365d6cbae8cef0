"""Builds stateful functions in MIL, Core ML's language, with coremltools checking each type.

Every value that the user did not name has a name that begins with `_`, so no two can clash.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from axnt._export.graph.node import Node
from axnt._export.graph.numerics import repeated
from axnt._export.graph.program import CONTROL, Graph, value_of, walk
from axnt._export.passes.constants import name_of
from axnt._export.refusals import refuse
from axnt._export.report import Cost
from axnt._names import tensor_names
from axnt.coreml._layout import Layout
from axnt.coreml._lowering import Lowered
from axnt.coreml._mil_operations import mil_call
from axnt.coreml._tools import ct
from axnt.coreml._weights import Weight, WeightFiles

# isort: split
from coremltools.converters.mil import mil
from coremltools.converters.mil.mil import Builder as mb
from coremltools.converters.mil.mil import types

_CONSTANTS = ("constant", "stored", "dequantise")


def _weight_name(node: Node) -> str | None:
    return tensor_names([path])[0] if (path := name_of(node)) else None


def _in_fewest_bits(codes: np.ndarray) -> np.ndarray:
    lowest, nibbles = (
        (-8, types.np_int4_dtype) if codes.dtype.kind == "i" else (0, types.np_uint4_dtype)
    )
    return codes.view(nibbles) if lowest <= codes.min() and codes.max() < lowest + 16 else codes


def _unknown(var: Any) -> Any:
    """coremltools would take the first value of a loop's variable for its only one."""
    var._sym_val = None
    return var


class Emitter:
    def __init__(self, layout: Layout, weights: WeightFiles) -> None:
        self._layout, self._weights = layout, weights

    def function(self, name: str, lowered: Lowered) -> Any:
        """Every function declares all of the state, so that they can share one `MLState`."""
        signature, shapes = self._layout.functions[name], self._layout.state_shapes()
        placeholders = {}
        for tensor in signature.inputs:
            shape, dtype = self._layout.input_type(tensor)
            placeholders[tensor.name] = mb.placeholder(
                shape, types.numpy_type_to_builtin_type(dtype)
            )
        placeholders |= {n: mb.state_tensor_placeholder(s, types.fp16) for n, s in shapes.items()}
        output_names = [tensor.name for tensor in signature.outputs]
        self._taken, self._numbers = {*placeholders, *output_names}, itertools.count()
        self._vars: collections.ChainMap[Any, Any] = collections.ChainMap()
        with mil.Function(placeholders, opset_version=ct.target.iOS18) as block:
            stored = {n: mb.read_state(input=block.inputs[n], name=self._name()) for n in shapes}
            inputs = [block.inputs[tensor.name] for tensor in signature.inputs]
            results = self._graph(lowered.graph, [*stored.values(), *inputs])
            outputs = results[len(lowered.written) :]
            for state, new in zip(lowered.written, results):
                is_fragile = new.op is None or new.op.op_type in ("const", "fill", "read_state")
                if is_fragile or any(new is x for x in outputs):
                    # Core ML is reported to crash, or to lose the write, on each of these as it is.
                    zeros = mb.fill_like(
                        ref_tensor=stored[state], value=np.float16(0), name=self._name()
                    )
                    new = mb.add(x=zeros, y=new, name=self._name())
                mb.coreml_update_state(state=block.inputs[state], value=new, name=self._name())
            if not outputs:  # Core ML needs one.
                output_names = tensor_names([["done"]], placeholders, "_output")
                outputs = [mb.const(val=np.ones(1, np.int32), name=self._name())]
            block.set_outputs(self._own(outputs, block))
            for var, output_name in zip(block.outputs, output_names):
                var.name = output_name
            for var in inputs:
                if not var.child_ops:  # coremltools, too, gives Core ML a use for every input.
                    mb.identity(x=var, name=self._name())
        return block

    def _name(self, wanted: str | None = None) -> str:
        name = wanted if wanted and wanted not in self._taken else f"_v{next(self._numbers)}"
        self._taken.add(name)
        return name

    def _own(self, results: Sequence[Any], block: Any) -> list[Any]:
        """Gives each result of a block an operation of its own in that block."""
        owned: list[Any] = []
        for var in results:
            is_own = var.op is not None and var.op.enclosing_block is block
            is_own = is_own and not var.op.op_type.startswith(("const", "read_state"))
            if not is_own or any(var is other for other in owned):
                var = mb.identity(x=var, name=self._name())
            owned.append(_unknown(var))
        return owned

    def _graph(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        self._vars.update(zip(graph.parameters, arguments, strict=True))
        for node in walk(graph.results, lambda x: x.fixed):
            if not node.fixed:
                self._var(node)
        return [self._tensor(x) for x in graph.results]

    def _tensor(self, node: Node) -> Any:
        """As `_var`, but never a scalar."""
        is_scalar = node.ndim == 0 and node.op in _CONSTANTS
        return (
            self._const((node, 1), lambda: value_of(node)[None]) if is_scalar else self._var(node)
        )

    def _var(self, node: Node) -> Any:
        if node not in self._vars:
            self._vars[node] = self._emit(node)
        return self._vars[node]

    def _const(
        self, key: Hashable, compute: Callable[[], np.ndarray], name: str | None = None
    ) -> Any:
        def define(weight: Weight) -> Any:
            if weight.identity not in self._vars:
                value = weight.value if weight.value.ndim else weight.value[()]
                self._vars[weight.identity] = mb.const(val=value, name=self._name(name))
                self._vars[weight.identity].op.weight_id = weight.identity
            return self._vars[weight.identity]

        return self._weights.constant(key, compute, define)

    def _argument(self, x: Any) -> Any:
        if isinstance(x, list):
            return [self._argument(each) for each in x]
        if isinstance(x, Node):
            return self._var(x)
        if x is not None and not isinstance(x, str | tuple):  # Those get a constant of their own.
            array = np.asarray(x, np.int32 if type(x) is int else None)
            return self._const((array.dtype, array.shape, array.tobytes()), lambda: array)
        return x

    def _emit(self, node: Node) -> Any:
        if node.op == "dequantise":
            return self._dequantise(node)
        if node.op in _CONSTANTS:
            return self._const(node, lambda: value_of(node), _weight_name(node))
        if node.op in CONTROL:
            return self._control(node)
        if node.op == "result":
            return self._vars[node.inputs[0]][node.attrs["index"]]
        if node.op == "reshape" and {node.shape, node.inputs[0].shape} == {(), (1,)}:
            return self._tensor(node.inputs[0])
        if node.op == "top_k" and (key := (*node.inputs, node.attrs["k"])) in self._vars:
            return self._vars[key][node.attrs["indices"]]
        try:
            op, arguments = mil_call(node)
            arguments = {name: self._argument(x) for name, x in arguments.items()}
            result = getattr(mb, op)(**arguments, name=self._name(node.label))
        except (KeyError, ValueError, AssertionError) as error:
            types_given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in node.inputs)
            advice = f"Core ML lacks it for {types_given}. Write it another way, or in the app."
            raise refuse(node.op, node.line, advice) from error
        if node.op == "top_k":
            self._vars[key] = result
            return result[node.attrs["indices"]]
        return result

    def _dequantise(self, node: Node) -> Any:
        codes, scales, offsets = node.inputs
        blocks = tuple(np.lcm(scales.shape, offsets.shape))

        def per_block(x: Node) -> Any:
            return self._const((x, blocks), lambda: repeated(value_of(x), blocks))

        return mb.constexpr_blockwise_shift_scale(
            data=self._const((codes, "codes"), lambda: _in_fewest_bits(value_of(codes))),
            scale=per_block(scales),
            offset=per_block(offsets) if value_of(offsets).any() else None,
            name=self._name(_weight_name(codes)),
        )

    def _block(self, graph: Graph, arguments: Sequence[Any], is_test: bool = False) -> list[Any]:
        self._vars = self._vars.new_child()
        results = self._graph(graph, arguments)
        self._vars = self._vars.parents
        if is_test:
            return [_unknown(mb.squeeze(x=results[0], name=self._name()))]
        return self._own(results, mil.curr_block())

    def _control(self, node: Node) -> list[Any]:
        first, second = node.attrs["graphs"]
        inputs = [self._tensor(x) for x in node.inputs]
        # A constant is defined once, outside, however many blocks use it.
        for x in walk([*first.results, *second.results], lambda x: x.op in _CONSTANTS):
            if x.op in _CONSTANTS:
                self._var(x)
        count = len(second.results)

        def test(*carry: Any) -> list[Any]:
            for var in carry:
                _unknown(var).name = self._name()
            return self._block(first, [*carry, *inputs[count:]], is_test=True)

        if node.op == "branch":
            results = mb.cond(
                pred=mb.squeeze(x=inputs[0], name=self._name()),
                _true_fn=lambda: self._block(first, inputs[1:]),
                _false_fn=lambda: self._block(second, inputs[1:]),
                name=self._name(),
            )
        else:
            results = mb.while_loop(
                _cond=test,
                _body=lambda *carry: self._block(second, [*carry, *inputs[count:]]),
                loop_vars=tuple(inputs[:count]),
                name=self._name(),
            )
        return list(results) if isinstance(results, list | tuple) else [results]


def _operations(block: Any) -> Iterator[Any]:
    for op in block.operations:
        if not op.op_type.startswith("const"):
            yield op
        for inner in op.blocks:
            yield from _operations(inner)


def cost(function: Any) -> Cost:
    operations = list(_operations(function))
    # A write to state has no result of its own.
    results = [op.outputs for op in operations if op.op_type != "coreml_update_state"]
    sizes = [
        math.prod(x.shape) * np.dtype(types.nptype_from_builtin(x.dtype)).itemsize
        for each in results
        for x in each
    ]
    wide = sum(any(x.dtype == types.fp32 for x in each) for each in results)
    return Cost(len(operations), wide, sum(sizes))
