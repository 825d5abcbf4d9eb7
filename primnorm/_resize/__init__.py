"""Resizing: a filter along each axis in turn, tile by tile."""
