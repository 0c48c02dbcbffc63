"""A transformers model without its weights: how it is built, filled, hooked and run. No calibration."""
