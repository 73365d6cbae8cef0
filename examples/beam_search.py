"""A transformer that is scanned over its layers, with a cache for each layer of each sequence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt import implicit, in_order, init, managed, restores

LAYERS, WIDTH, TOKENS, CONTEXT, BEAMS = 3, 8, 11, 8, 4

random = np.random.default_rng(0)
embedding = jnp.array(random.normal(size=(TOKENS, WIDTH)))
positions = jnp.array(random.normal(size=(CONTEXT, WIDTH)))
weights = jnp.array(random.normal(0, WIDTH**-0.5, (LAYERS, 4, WIDTH, WIDTH)))

keys: jax.Array
values: jax.Array
position: jax.Array


@managed("layers", per_iteration=True)
@implicit
@restores(keys=np.zeros((CONTEXT, WIDTH)), values=np.zeros((CONTEXT, WIDTH)))
def layer(weight, x, at):
    global keys, values
    query, key, value = weight[:3] @ x
    keys, values = keys.at[at].set(key), values.at[at].set(value)
    scores = jnp.where(jnp.arange(CONTEXT) <= at, keys @ query / WIDTH**0.5, -jnp.inf)
    x += jax.nn.softmax(scores) @ values
    return jax.nn.standardize(x + jnp.tanh(weight[3] @ x))


@jax.vmap
@implicit
@restores(position=0)
def decode(token):
    global position
    start = embedding[token] + positions[position]
    x, _ = lax.scan(lambda x, weight: (layer(..., weight, x, position), None), start, weights)
    position += 1
    return jax.nn.log_softmax(embedding @ x / WIDTH)


@managed("sequences", init=lambda tokens, parents: init(decode, tokens))
def extend(state, tokens, parents):
    """Each sequence goes on from its parent's state, or with a parent of -1 starts anew."""

    def choose(leaf, fresh):
        return jax.vmap(jnp.where)(parents < 0, fresh, leaf[parents])

    return decode(jax.tree.map(choose, state, init(decode, tokens)), tokens)


@jax.jit(donate_argnames="state")
@implicit
@in_order
def search(first):
    """The best continuations of a token, and their log probabilities."""

    def grow(beams, length):
        texts, scores, log_probabilities = beams
        scores, best = lax.top_k((scores[:, None] + log_probabilities).ravel(), BEAMS)
        parents, tokens = jnp.divmod(best, TOKENS)
        return (
            texts[parents].at[:, length].set(tokens),
            scores,
            extend(..., tokens, parents),
        ), None

    texts = jnp.full((BEAMS, CONTEXT), first)
    scores = jnp.where(jnp.arange(BEAMS) == 0, 0, -jnp.inf)
    start = texts, scores, extend(..., texts[:, 0], jnp.full(BEAMS, -1))
    return lax.scan(grow, start, jnp.arange(1, CONTEXT))[0][:2]


state, found = None, {}
for first in (3, 7):
    state, found[first] = search(state, first)
    print(f"after {first}: {found[first][0][0].tolist()}")
print(state)
