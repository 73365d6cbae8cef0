"""JAX's side of a verification."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from axnt._export.expanded import expanded
from axnt._export.signature import Path
from axnt._export.step import Step
from axnt._tracing import jax_internals
from axnt.quax import _control_flow
from axnt.quax._interpreter import Interpreter
from axnt.quax._value import plain

_MOST_TURNS = 1000
_SHAKES = 5
_LARGEST_DRAW = 2**16
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
# What jumps when a float operand moves a little.
_DECISIONS = frozenset(
    ["argmax", "argmin", "top_k", "sort", "lt", "le", "gt", "ge", "floor", "ceil", "round"]
)


class Outcome(NamedTuple):
    state: dict[Path, Any]
    outputs: Sequence[Any]


@jax.jit
def _scaled(x: Any, *noises: Any) -> Any:
    return (x * (1 + sum(noises))).astype(x.dtype)


def _shaken(tree: Any, size: float, seed: int) -> Any:
    """Moves each float by about `size` of itself. The opposite `size` moves it the other way."""
    generator = np.random.default_rng(seed)

    def shake(x: Any) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        # Noise for each row and each column is as good for a large array, and quick to draw.
        shapes = [(*x.shape[:-1], 1), x.shape[-1:]] if x.size > _LARGEST_DRAW else [x.shape]
        return _scaled(
            x, *(generator.uniform(-1, 1, shape).astype(np.float32) * size for shape in shapes)
        )

    return jax.tree.map(shake, tree)


class _Conditions(NamedTuple):
    # Made-up inputs could hang `while x < 100: x *= 2`. This becomes zero once a loop reaches it.
    most_turns: Any
    shake: tuple[Any, Any] | None  # The size and seed of the noise on what each decision is given.


def _run(jaxpr: Any, operands: Sequence[Any], conditions: _Conditions) -> tuple[list[Any], Any]:
    trace = _Conditioned()
    trace.conditions = conditions
    results = trace.call(lambda *args: jax_internals.evaluate(jaxpr, args), operands)
    return results, trace.conditions


class _Conditioned(Interpreter):
    conditions: _Conditions

    def intercepts(self, primitive: Primitive) -> bool:
        is_shaken = self.conditions.shake is not None and primitive.name in _DECISIONS
        return is_shaken or primitive in _control_flow.PRIMITIVES

    def dispatch(self, primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
        if not self.intercepts(primitive):
            return super().dispatch(primitive, operands, params)
        if primitive.name in _DECISIONS:
            first, *others = map(plain, operands)
            return primitive.bind(self._noisy(first), *others, **params)
        if primitive is primitives.while_p:
            return self._while(operands, params)
        results, self.conditions = _control_flow.rebuild(
            primitive, params, _run, operands, self.conditions
        )
        return results

    def _noisy(self, x: Any) -> Any:
        if self.conditions.shake is None or not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            return x
        size, seed = self.conditions.shake
        phases = np.random.default_rng(0).uniform(0, 1000, jnp.shape(x)).astype(np.float32)
        return (x * (1 + size * jnp.sin(phases * (1 + seed)))).astype(jnp.result_type(x))

    def _while(self, operands: list[Any], params: dict[str, Any]) -> list[Any]:
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def wanted(carry: list[Any], conditions: _Conditions) -> Any:
            (lanes,), _ = _run(params["cond_jaxpr"], [*operands[:split], *carry], conditions)
            return jnp.asarray(lanes)

        def goes_on(carried: Any) -> Any:
            carry, conditions, _ = carried
            return wanted(carry, conditions).any() & (conditions.most_turns > 0)

        def turn(carried: Any) -> Any:
            carry, conditions, turns = carried
            lanes = wanted(carry, conditions)
            new, conditions = _run(
                params["body_jaxpr"], [*operands[split:start], *carry], conditions
            )
            new = list(map(plain, new))
            if lanes.ndim:  # Under `vmap`, a lane that has ended stands still.
                masks = [jnp.expand_dims(lanes, range(lanes.ndim, x.ndim)) for x in new]
                new = list(map(jnp.where, masks, new, carry))
            most_turns = jnp.where(turns < conditions.most_turns, conditions.most_turns, 0)
            return new, conditions._replace(most_turns=most_turns), turns + 1

        results, self.conditions, _ = lax.while_loop(
            goes_on, turn, (list(map(plain, operands[start:])), self.conditions, 0)
        )
        return results


class Reference:
    """Runs a step's own jaxpr, before any rewrite, with its weights as arguments."""

    def __init__(self, step: Step) -> None:
        self.step = step
        leaves = enumerate(step.start.items(), len(step.weights))
        self._positions = {path: i for i, (path, _) in leaves}
        given = dict(enumerate([*step.weights, *step.start.values()]))
        self._arguments = jax.device_put(given)
        for i in {*range(len(step.weights)), *step.quantised}:
            self._arguments[i] = expanded(step.quantised[i]() if i in step.quantised else given[i])

        def run(arguments: list[Any], conditions: _Conditions) -> tuple[list[Any], _Conditions]:
            results, conditions = _run(step.jaxpr, arguments, conditions)
            return list(map(plain, results)), conditions

        self._compiled = jax.jit(run, compiler_options=_QUICK_TO_COMPILE)

    def __call__(
        self, state: Mapping[Path, Any], inputs: Sequence[Any], may_hang: bool
    ) -> Outcome | None:
        """Gives None if the inputs `may_hang` a loop, and one does not end soon."""
        conditions = _Conditions(_MOST_TURNS if may_hang else 2**31 - 1, None)
        return self._call(self._with_state(state), inputs, conditions)

    def _with_state(self, state: Mapping[Path, Any]) -> dict[int, Any]:
        return self._arguments | {i: state[p] for p, i in self._positions.items() if p in state}

    def _call(
        self, arguments: dict[int, Any], inputs: Sequence[Any], conditions: _Conditions
    ) -> Outcome | None:
        results, conditions = self._compiled([*arguments.values(), *inputs], conditions)
        state = {path: x for path, x in zip(self._positions, results) if path in self.step.changed}
        return Outcome(state, results[len(self._positions) :]) if conditions.most_turns else None

    def neighbours(
        self, state: Mapping[Path, Any], inputs: Sequence[Any], size: float
    ) -> Iterator[Outcome]:
        """What JAX gives when inputs, state, matrices and decisions move by about their rounding.

        Other weights stay, since a package must not round frequencies, say, as it may a matrix.
        """
        arguments = self._with_state(state)
        movable = {
            i: x
            for i, x in arguments.items()
            if i >= len(self.step.weights) or sum(n > 1 for n in x.shape) > 1
        }
        for seed, sign in itertools.product(range(_SHAKES), (1, -1)):
            moved, moved_inputs = _shaken((movable, inputs), sign * size, seed)
            # Shaking decisions needs another compilation, so the first pair does without.
            conditions = _Conditions(_MOST_TURNS, (sign * size, seed) if seed else None)
            if outcome := self._call(arguments | moved, moved_inputs, conditions):
                yield outcome
