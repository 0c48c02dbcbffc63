"""The checkpoint formats. Each has its limits, its writer and its reader side by side."""
