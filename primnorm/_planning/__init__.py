"""From shapes, strides and formats to plans. Pure Python: nothing here compiles or runs a kernel."""
