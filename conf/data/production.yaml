# The mix for production runs: conversations, web text in six languages, code and arithmetic.
tasks:
  chat:
    weight: 35
    hub: HuggingFaceH4/ultrachat_200k
    revision: 8049631c405ae6576f93f445c6b8166f76f5505a
    split: train_sft
    column: messages
  web:
    weight: 25
    hub: allenai/c4
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    files: en/c4-train.0000?-of-01024.json.gz
    split: train
    column: text
  code:
    weight: 20
    hub: ise-uiuc/Magicoder-OSS-Instruct-75K
    revision: 5f839b1f368a76b161028bb9edff055db34022b2
    split: train
    prompt_column: problem
    response_column: solution
  maths:
    weight: 10
    hub: openai/gsm8k
    revision: e53f048856ff4f594e959d75785d2c2d37b678ee
    subset: main
    split: train
    prompt_column: question
    response_column: answer
  web_zh:
    weight: 2
    hub: allenai/c4
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    files: multilingual/c4-zh.tfrecord-00000-of-01024.json.gz
    split: train
    column: text
  web_es:
    weight: 2
    hub: allenai/c4
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    files: multilingual/c4-es.tfrecord-00000-of-02048.json.gz
    split: train
    column: text
  web_de:
    weight: 2
    hub: allenai/c4
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    files: multilingual/c4-de.tfrecord-00000-of-02048.json.gz
    split: train
    column: text
  web_ja:
    weight: 2
    hub: allenai/c4
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    files: multilingual/c4-ja.tfrecord-00000-of-01024.json.gz
    split: train
    column: text
  web_ru:
    weight: 2
    hub: allenai/c4
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    files: multilingual/c4-ru.tfrecord-00000-of-04096.json.gz
    split: train
    column: text
