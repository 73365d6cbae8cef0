"""Parts of quax that follow experimental JAX interfaces, and change when those do."""
