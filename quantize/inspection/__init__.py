"""Describes and compares checkpoints and the files that are published with them, and infers their recipes."""
