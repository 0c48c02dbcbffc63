"""Trains a quantized model's scales, norms and routers against its source, with the codes frozen."""
