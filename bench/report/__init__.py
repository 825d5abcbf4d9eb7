"""The published tables of speed, and their chart."""
