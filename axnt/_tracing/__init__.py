"""How state travels from a block to its boundary, through JAX's transforms."""
