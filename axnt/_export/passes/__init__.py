"""Rewrites of a graph that serve every target."""
