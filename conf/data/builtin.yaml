# Model-written text and generated problems that ship with the package. Needs no network.
tasks:
  prose: {builtin: v1/prose, weight: 7}
  code: {builtin: v1/code, weight: 3}
  maths: {builtin: v1/maths, weight: 3}
  chat: {builtin: v1/chat, weight: 4}
  languages: {builtin: v1/languages, weight: 3}
