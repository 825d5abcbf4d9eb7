"""The published speed table and chart."""
