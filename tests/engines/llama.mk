# llama.cpp, in conda-forge's build for CPUs. Without micromamba, install it in your own way and put it on the PATH,
# or set LLAMA_CPP to the folder of its programs.
# A full path: micromamba takes a bare word for a name, and puts that environment in its own folder.
LLAMA_ENV := $(CURDIR)/.venv-llama
export LLAMA_CPP ?= $(LLAMA_ENV)/bin

.PHONY: test-llama
test-llama: install llama
	@PATH="$(LLAMA_CPP):$$PATH" command -v llama-perplexity >/dev/null || \
		{ echo "No llama.cpp. Install micromamba, or see tests/engines/llama.mk." >&2; exit 1; }
	$(PYTEST) tests/engines/llama

.PHONY: llama
llama:
	@[ -x "$(LLAMA_CPP)/llama-perplexity" ] || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix "$(LLAMA_ENV)" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
test test-slow: llama
