"""Throughput against size and shape, to find the cliffs that a table of workloads misses."""
