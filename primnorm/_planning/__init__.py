"""From shapes, strides and formats to plans. Pure Python, which neither compiles nor runs."""
