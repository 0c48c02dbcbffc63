# KL, top-1 agreement and perplexity on a little text, and the eight fixtures.
samples: 10
seq_len: 128
fixtures: true
