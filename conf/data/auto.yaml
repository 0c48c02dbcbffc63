# The built-in text if it is enough for the model and the recipe, and otherwise `production`.
# Any key under data= makes it the built-in mix with that change.
defaults:
  - builtin
  - _self_
auto: true
