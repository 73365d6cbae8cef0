"""Children with a branch of their own, and a flat child that shares its parent's keys."""

import jax

from axnt import implicit, managed, restores

total: jax.Array
calls: jax.Array


@managed("stage{i}")
@jax.jit
@implicit
@restores(total=0.0)
def stage(i, x):
    global total
    total += x
    return total


@managed
@implicit
@restores(calls=0)
def count():
    global calls
    calls += 1


@jax.jit
@implicit
def pipeline(x):
    count(...)
    return stage(..., 1, stage(..., 0, x))


state = None
for _ in range(3):
    state, y = pipeline(state, 1.0)
print(state)
print(f"{state.calls} calls; totals {state.stage0.total} and {state.stage1.total}")
