"""The tests of primnorm."""
