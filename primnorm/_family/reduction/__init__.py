"""Reductions over any axes, and passes that follow them while their data is still in cache."""
