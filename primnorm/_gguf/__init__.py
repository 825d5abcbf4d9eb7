"""llama.cpp's block formats: a table of their fields, and two kernels that serve them all."""
