# UltraChat 200k: English conversations of several turns.
tasks:
  ultrachat:
    hub: HuggingFaceH4/ultrachat_200k
    revision: 8049631c405ae6576f93f445c6b8166f76f5505a
    split: train_sft
    column: messages
