"""Moves arrays between layouts and types: for `reorder`, and for the copies of other families."""
