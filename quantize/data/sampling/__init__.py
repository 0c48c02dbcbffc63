"""Draws rows from each task and packs them into samples of tokens."""
