"""One differential test of every function in the catalogue, on calls that Hypothesis draws.

An example is a *model*, which fixes what kernels are compiled for, and several inputs to it. Each
input has its own sizes, views and data, and is held to the reference twice.

    pytest tests/generated                          # a few examples of each function
    python -m tests.generated --seed 7 --minutes 30
"""
