# The source model's own answers to varied requests. It has to fit in memory.
tasks:
  self: {written_by: source}
