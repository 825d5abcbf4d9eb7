"""The loops of reductions. A family's records say what is reduced, and what becomes of it."""
