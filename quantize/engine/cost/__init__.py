"""Estimates from headers what a run will cost in time, memory and disk."""
