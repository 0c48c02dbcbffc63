# C4: English web pages, from its first ten shards.
tasks:
  c4:
    hub: allenai/c4
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    files: en/c4-train.0000?-of-01024.json.gz
    split: train
    column: text
