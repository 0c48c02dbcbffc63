"""mmproj.gguf: a model's vision tower and projector, which llama.cpp loads beside the language model."""
