"""Where a run works: its folder, the machine, and results that runs share."""
