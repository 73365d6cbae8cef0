"""What axnt says when state has no way to reach a boundary, and the fix."""

import jax

from axnt import implicit, in_order, managed, restores

total: jax.Array


@restores(total=0.0)
def block(x):
    global total
    total += x
    return total


@jax.jit
def helper(x):
    return block(x)


mistakes = {
    "No boundary": lambda: block(1.0),
    "A plain jit on the way": lambda: implicit(lambda x: helper(x))(None, 1.0),
    "One key restored twice": lambda: implicit(lambda x: block(block(x)))(None, 1.0),
}
for title, mistake in mistakes.items():
    try:
        mistake()
    except (NameError, RuntimeError) as error:
        print(f"{title}: {type(error).__name__}: {error}\n")

fixed = managed(jax.jit(implicit(block)))
print("Fixed:", implicit(lambda x: fixed(..., x))(None, 1.0)[1])
print("Twice, in order:", implicit(in_order(lambda x: block(block(x))))(None, 1.0)[1])
