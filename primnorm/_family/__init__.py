"""What families share: the checked call, copies, reductions, windows and computed scales."""
