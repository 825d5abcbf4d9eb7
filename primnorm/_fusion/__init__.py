"""Post-ops and quantization: what every family does to a value on its way in and out."""
