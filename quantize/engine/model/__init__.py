"""Builds a transformers model without its weights, and fills, hooks and runs it. Nothing here calibrates."""
