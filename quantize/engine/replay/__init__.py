"""Shows a model its data a layer at a time, as the `Layer` and `Stage` objects that methods work on."""
