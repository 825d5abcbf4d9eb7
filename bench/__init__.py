"""Benchmarks of primnorm. See docs/how-it-works/benchmarks.md."""
