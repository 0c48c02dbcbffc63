"""Checks and scores, all made from the written files."""
