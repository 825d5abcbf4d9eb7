"""Benchmarks of primnorm. Run them from the repository root: see docs/benchmarks.md."""
