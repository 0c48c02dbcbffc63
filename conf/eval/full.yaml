# The same scores as `quick`, on nearly all of the built-in scoring text. With eval.data, raise eval.samples to suit.
samples: 35
seq_len: 256
fixtures: true
