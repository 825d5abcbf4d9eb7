"""Layer, RMS, batch, instance and group norm, and `moments`, forward and backward."""
