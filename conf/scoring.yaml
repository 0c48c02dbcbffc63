# The root of the settings of `quantize eval`.
defaults:
  - eval: quick
