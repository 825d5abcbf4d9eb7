"""The machine: its CPU, number formats, compiler, kernel cache and threads."""
