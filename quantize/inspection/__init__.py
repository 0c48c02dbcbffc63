"""Other people's files and checkpoints: what they say, and a recipe that says the same."""
