"""Puts the stages together: a run, and the scoring of a checkpoint that exists."""
