"""Softmax and log softmax."""
