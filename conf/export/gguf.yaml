# For llama.cpp, Ollama and LM Studio.
name: gguf
