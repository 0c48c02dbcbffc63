"""Changes to a layer's weights that leave its results as they were."""
