# KL, top-1 agreement and perplexity on over 4,096 tokens, and the eight test prompts.
samples: 36
seq_len: 128
fixtures: true
