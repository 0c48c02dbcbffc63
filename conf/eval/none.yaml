# No scores and no test prompts. The structural checks still run.
enabled: false
