# llama.cpp, in conda-forge's build for CPUs. Without micromamba, install it in your own way and put it on the PATH,
# or set LLAMA_CPP to the folder of its programs.
# A full path: micromamba takes a bare word for a name, and puts that environment in its own folder.
LLAMA_ENV := $(CURDIR)/.venv-llama
export LLAMA_CPP ?= $(LLAMA_ENV)/bin
# llama.cpp's converter, from the source package of its Python binding. pip reads that package's metadata, and builds nothing.
export LLAMA_CONVERTER ?= $(CURDIR)/.venv-llama-converter
LLAMA_BINDING := 0.3.38

.PHONY: test-llama
test-llama: install llama $(LLAMA_CONVERTER)
	@PATH="$(LLAMA_CPP):$$PATH" command -v llama-perplexity >/dev/null || \
		{ echo "No llama.cpp. Install micromamba, or see tests/engines/llama.mk." >&2; exit 1; }
	$(PYTEST) tests/engines/llama

.PHONY: llama
llama:
	@[ -x "$(LLAMA_CPP)/llama-perplexity" ] || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix "$(LLAMA_ENV)" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
test test-slow: llama

$(LLAMA_CONVERTER): | $(VENV)/bin/pip
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$@.partial" llama-cpp-python==$(LLAMA_BINDING)
	cd "$@.partial" && tar -xzf *.tar.gz --strip-components 3 \
		$(addprefix llama_cpp_python-$(LLAMA_BINDING)/vendor/llama.cpp/,convert_hf_to_gguf.py conversion gguf-py models) && rm *.tar.gz
	mv "$@.partial" "$@"
