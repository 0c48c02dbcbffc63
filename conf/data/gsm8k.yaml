# GSM8K: school arithmetic problems with worked answers.
tasks:
  gsm8k:
    hub: openai/gsm8k
    revision: e53f048856ff4f594e959d75785d2c2d37b678ee
    subset: main
    split: train
    prompt_column: question
    response_column: answer
