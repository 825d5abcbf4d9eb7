"""What primnorm should compute, as plain float64 NumPy. Nothing here imports primnorm.

layouts    logical arrays to and from tagged, blocked ones
narrowing  the one rounding of a store, and quantization
post       post-op chains, their error bounds and their derivatives
norm       the five norms and their gradients
softmax    softmax, log softmax and their gradients
pool       max and average pooling and their gradients
"""
