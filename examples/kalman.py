"""Tracks many objects at once, and corrects each only when its measurement arrives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from axnt import implicit, managed, restores

MOTION = np.array([[1.0, 1.0], [0.0, 1.0]])
PROCESS_NOISE, SENSOR_NOISE = 0.01 * np.eye(2), 0.25

estimate: jax.Array
covariance: jax.Array
corrections: jax.Array


@restores(corrections=0)
def correct(estimate, covariance, measured):
    global corrections
    corrections += 1
    gain = covariance[:, 0] / (covariance[0, 0] + SENSOR_NOISE)
    return estimate + gain * (measured - estimate[0]), covariance - jnp.outer(gain, covariance[0])


@managed("objects")
@jax.vmap
@implicit
@restores(estimate=np.zeros(2), covariance=np.eye(2))
def track(measured):
    global estimate, covariance
    predicted = MOTION @ estimate, MOTION @ covariance @ MOTION.T + PROCESS_NOISE, measured
    estimate, covariance = lax.cond(jnp.isnan(measured), lambda *p: p[:2], correct, *predicted)
    return estimate[0]


@jax.jit
@implicit
def follow(measurements):
    return lax.map(lambda row: track(..., row), measurements)


generator = np.random.default_rng(0)
truth = np.arange(1, 41)[:, None] * generator.uniform(-1, 1, 8)
measurements = truth + generator.normal(0, 0.5, truth.shape)
measurements[generator.random(truth.shape) < 0.4] = np.nan
state, positions = follow(None, measurements)
print("corrections per object:", state.objects.corrections)
print(f"final error: {np.abs(positions[-1] - truth[-1]).mean():.2f}")
