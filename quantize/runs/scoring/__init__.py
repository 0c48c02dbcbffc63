"""The commands that score a checkpoint, in a run or after it."""
