"""All that is settled before the expensive work begins."""
