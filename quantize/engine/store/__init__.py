"""Keeps what outlives a forward pass: activations within a memory limit, and finished layers on disk."""
