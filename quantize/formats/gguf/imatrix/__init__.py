"""Importance matrices: for each matrix of a model, the mean square of each of its inputs over some text."""
