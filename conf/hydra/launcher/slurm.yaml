# hydra/launcher=slurm: a job with one GPU for each run of a sweep. Add hydra.launcher.partition=NAME and the like.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 8
mem_gb: 128
timeout_min: 480
array_parallelism: 8
