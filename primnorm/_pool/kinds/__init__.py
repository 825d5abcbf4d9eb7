"""The kinds of window, one in each file. `base` says what the planner asks of them."""
