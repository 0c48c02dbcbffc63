"""The model-written text that ships with the package."""
