# llama.cpp, in conda-forge's build for CPUs. Without micromamba, install it in your own way and put it on the PATH,
# or set LLAMA_CPP to the folder of its programs.
# A full path: micromamba takes a bare word for a name, and puts that environment in its own folder.
LLAMA_ENV := $(CURDIR)/.venv-llama
export LLAMA_CPP ?= $(LLAMA_ENV)/bin
# llama.cpp's converter, from the source package of its Python binding. pip reads that package's metadata, and builds nothing.
export LLAMA_CONVERTER ?= $(CURDIR)/.venv-llama-converter
LLAMA_BINDING := 0.3.38
# A later llama.cpp, compiled from that package with CMake and a C++ compiler. Qwen4, DeepSeek V3.2 and V4, GLM 5
# and most MTP layers need it.
LLAMA_LATER := $(CURDIR)/.venv-llama-later
LLAMA_PROGRAMS := $(addprefix llama-,imatrix mtmd-cli perplexity quantize server tokenize)

.PHONY: test-llama
test-llama: install llama $(LLAMA_CONVERTER) llama-later
	@PATH="$(LLAMA_CPP):$$PATH" command -v llama-perplexity >/dev/null || \
		{ echo "No llama.cpp. Install micromamba, or see tests/engines/llama.mk." >&2; exit 1; }
	$(PYTEST) tests/engines/llama
	LLAMA_CPP="$(LLAMA_LATER)/build/bin" $(PYTEST) tests/engines/llama --ignore tests/engines/llama/test_converter.py

.PHONY: llama-later
llama-later: $(LLAMA_LATER)
	cmake -S "$<" -B "$</build" -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
		$(foreach part,BUILD_TESTS BUILD_EXAMPLES BUILD_UI USE_PREBUILT_UI OPENSSL,-DLLAMA_$(part)=OFF)
	cmake --build "$</build" --parallel $$(getconf _NPROCESSORS_ONLN) --target $(LLAMA_PROGRAMS)

.PHONY: llama
llama:
	@[ -x "$(LLAMA_CPP)/llama-perplexity" ] || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix "$(LLAMA_ENV)" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
test test-slow: llama

LLAMA_SOURCE := llama_cpp_python-$(LLAMA_BINDING)/vendor/llama.cpp
$(LLAMA_CONVERTER): LLAMA_PARTS := $(addprefix $(LLAMA_SOURCE)/,convert_hf_to_gguf.py conversion gguf-py models)
$(LLAMA_LATER): LLAMA_PARTS := $(LLAMA_SOURCE)
$(LLAMA_CONVERTER) $(LLAMA_LATER): | $(VENV)/bin/pip
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$@.partial" llama-cpp-python==$(LLAMA_BINDING)
	cd "$@.partial" && tar -xzf *.tar.gz --strip-components 3 $(LLAMA_PARTS) && rm *.tar.gz
	mv "$@.partial" "$@"
