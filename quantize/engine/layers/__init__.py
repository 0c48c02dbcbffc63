"""The layers and stages that methods act on, and the statistics of their inputs."""
