"""Finds the ranges of values, and from them scales. The quantizing calls and the norms use it."""
