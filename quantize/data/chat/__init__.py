"""Conversations as the model sees them: through its chat template, with tools and images."""
