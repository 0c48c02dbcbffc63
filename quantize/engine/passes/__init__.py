"""Runs the forward passes of many batches in step, with one layer of the model in memory at a time."""
