"""What a run writes down about itself: the manifest and the metrics."""
