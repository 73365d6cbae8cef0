"""What the export tests share."""

import jax
import numpy as np
import pytest

from axnt import coreml

both_precisions = pytest.mark.parametrize("precision", [None, "float16"])


def normal(*shape, seed=0, scale=1.0):
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(np.float32)


def export_pure(fn, *examples, path, **options):
    """Exports a function without state. Gives its report, and a function that runs the package."""
    report = coreml.export(lambda s, *xs: (s, fn(*xs)), *examples, path=path, state=(), **options)
    model = coreml.load(path)

    def run(*arrays):
        outputs = model.predict({f"xs_{i}": x for i, x in enumerate(arrays)})
        return jax.tree.structure(jax.eval_shape(fn, *arrays)).unflatten(outputs.values())

    return report, run
