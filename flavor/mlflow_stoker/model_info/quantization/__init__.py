"""The formats of quantized weights."""
