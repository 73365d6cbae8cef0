import re

import jax.numpy as jnp
import numpy as np
from coreai.authoring import AIModelAsset

generator = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(generator.normal(size=shape) / np.sqrt(shape[-1]), jnp.float32)


def program(path):
    return str(AIModelAsset.load(path).program).partition("{-#")[0]


def composites(path):
    return sorted(re.findall(r'composite_declaration<"(\w+)"', program(path)))


def stateless(fn):
    return lambda state, *x: (state, fn(*x))
