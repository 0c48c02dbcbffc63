"""Keeps what outlives a forward pass: activations within a memory limit, statistics, and finished layers on disk."""
