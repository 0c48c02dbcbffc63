# The root of a run's settings. `quantize --help` explains each key.
defaults:
  - _self_
  - recipe: null
  - data: auto
  - eval: quick
  - export: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model: null
revision: null
base_model: null
custom: null
calib:
  samples: null
  seq_len: null
  batch_size: null
  imatrix: null
  probe: null
out: null
overwrite: false
keep_source: true
device: auto
compute_dtype: auto
memory_limit: null
seed: 0
tp: null
hardware: null
context: null
trust_remote_code: false

# A run makes its own folder, so Hydra makes none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs
    subdir: .
  job:
    name: quantize
    chdir: false
