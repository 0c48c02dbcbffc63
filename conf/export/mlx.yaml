# The format of mlx-lm, for Apple silicon.
name: mlx
