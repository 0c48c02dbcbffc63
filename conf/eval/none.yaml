# No scores and no fixtures. The structural checks still run.
enabled: false
