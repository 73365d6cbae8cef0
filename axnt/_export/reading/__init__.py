"""From a flat jaxpr, through `jax.export` and StableHLO, to a graph."""
