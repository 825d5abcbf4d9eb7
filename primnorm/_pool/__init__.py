"""Max and average pooling, sliding and adaptive, forward and backward."""
