"""Before any call, the accessors find every block or raise."""

import collections
import functools
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from axnt import implicit, next_key, restores


@restores(total=np.zeros(2))
def add(x):
    global total
    total += x
    return total


class Layer:
    def __call__(self, x):
        return add(x)


class Holder:
    def __init__(self):
        self.block = add

    def run(self, x):
        return self.block(x)

    @property
    def inner(self):
        return Layer()


def make_layer():
    return Layer()


HOLDER, HOLDERS, BLOCKS, UNORDERED = Holder(), [Holder()], [add, jnp.sin], {add}
PAIR = collections.namedtuple("Pair", "first second")(jnp.sin, add)
SEQUENCE, OPTIMISER = eqx.nn.Sequential([eqx.nn.Lambda(add)]), optax.adam(1e-3)


def through_a_local(x):
    holder = HOLDER
    return holder.run(x)


def with_a_pullback(x):
    y, pull_back = jax.vjp(add, x)
    return pull_back(y)


def with_an_optimiser(weights, moments, x):
    gradient = jax.grad(lambda weights: add(weights @ x).sum())(weights)
    return OPTIMISER.update(gradient, moments, weights)


def in_statements(rows):
    import jax.numpy as numpy

    def body(carry, row):
        return carry, add(row + rows.sum())

    sums = []
    for row in rows:
        sums.append(row.sum())
    with jax.named_scope("rows"):
        try:
            return jax.lax.scan(body, None, numpy.stack(sums))
        except ValueError as error:
            raise TypeError(f"{rows}") from error


@pytest.mark.parametrize(
    "fn",
    [
        *(through_a_local, with_a_pullback, with_an_optimiser, in_statements),
        lambda x: Layer()(x),
        lambda x: make_layer()(x),
        lambda x: HOLDER.inner.__call__(x),
        lambda x: [holder.run(x) for holder in HOLDERS],
        lambda i, x: BLOCKS[i](x),
        lambda i, x: jax.lax.switch(i, BLOCKS, x),
        lambda x: next(iter(UNORDERED))(x),
        lambda x: PAIR.second(x),
        lambda x: SEQUENCE(x),
        lambda x: functools.partial(add, x)(),
        lambda is_on, x: (add if is_on else jnp.sin)(x),
        lambda x, i: add(x.at[i].add(1).astype("float32").reshape(-1)),
        lambda batch: add(sum(x.sum() for _, x in batch.items()) + batch.get("bias", 0)),
        lambda *args, **kwargs: add(*args, **kwargs),
    ],
)
def test_blocks_that_names_lead_to_are_found(fn):
    assert implicit(fn).initial_state._fields == ("total",)


class Stack:
    layers = ()

    def loop(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def counted(self, x):
        return [layer(x) for _, layer in enumerate(self.layers)]

    def item(self, x):
        return self.layers[0](x)

    def named(self, x):
        return [layer(x) for layer in self.table.values()]

    def scanned(self, x):
        return jax.lax.map(self.layer, x)

    def scaled(self, x):
        return jax.lax.cond(x.sum() > 0, add, jnp.sin, self.gain * x[0] + self.bias.sum())


def aliased(model, x):
    layer = model
    return layer(x)


def unpacked(blocks, x):
    first, _ = blocks
    return first(x)


def collected(block, x):
    blocks = []
    blocks.append(block)
    return blocks[0](x)


def imported(x):
    from users_own_module import block

    return block(x)


@pytest.mark.parametrize(
    "fn",
    [
        *(Stack.loop, Stack.counted, Stack.item, Stack.named, Stack.scanned),
        lambda block, x: block(x),
        lambda blocks, x: blocks[x.ndim](x),
        lambda block, x: jax.grad(block)(x),
        lambda block, x: jax.lax.cond(x > 0, add, block, x),
        lambda block, x: jax.lax.fori_loop(0, 2, block, x),
        lambda *blocks: [block() for block in blocks],
        *(aliased, unpacked, collected, imported),
        lambda blocks, x: [block(x) for _, block in blocks.items()],
        lambda blocks, x: blocks.get("first")(x),
        lambda blocks, x: [block(x) for block in list(blocks)[1:]],
        lambda block, x: (block or jnp.sin)(x),
        lambda block, x: (jnp.sin if x.ndim else block)(x),
        lambda block, x: operator.call(block, x),
        lambda block, x: jax.lax.map(xs=x, f=block),
        lambda block, x: jax.lax.switch(0, [add, block], x),
        lambda block, x: jnp.apply_along_axis(block, 0, x),
        lambda block, x: eqx.filter_checkpoint(block)(x),
        lambda block, x: eqx.nn.Sequential([eqx.nn.Lambda(block)])(x),
        lambda weights, rest, x: eqx.combine(weights, rest)(x),
        lambda model, x: model.update(x),
        lambda model, x: model.encode(x),
        lambda blocks, x: jax.tree.map(lambda block: block(x), blocks),
        lambda name, x: getattr(HOLDER, name)(x),
    ],
)
def test_blocks_that_arrive_with_the_arguments_are_never_left_out(fn):
    with pytest.raises(ValueError, match="may call blocks"):
        implicit(fn).initial_state  # noqa: B018


class Base:
    def __call__(self, x):
        return next_key()

    def forward(self, x):
        return add(self.gain * x)

    def hooked(self, x):
        return self.hook(x)

    def hook(self, x):
        return x


class Derived(Base):
    def forward(self, x):
        return super().forward(x)

    def hook(self, x):
        return add(x)


def test_inheritance():
    assert implicit(Derived.forward).initial_state._fields == ("total",)
    assert implicit(Derived().hooked).initial_state._fields == ("total",)
    with pytest.raises(ValueError, match=r"self\.hook"):
        implicit(Base.hooked).initial_state  # noqa: B018


def test_arrays_on_self_and_the_random_stream_need_no_arguments():
    assert implicit(Stack.scaled).initial_state._fields == ("total",)
    assert implicit(lambda: next_key()).initial_state._fields == ("next_key",)
