PYTHON ?= python3
VENV := .venv
PIP := $(VENV)/bin/pip install --constraint constraints.txt

.PHONY: demo test test-slow lint test-engines bench install

demo: $(VENV)/.runtime
	$(VENV)/bin/python -m quantize recipe=nvfp4_moe

# The models are tiny, so two workers of one thread each are faster than one of two.
PYTEST := OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses 2 --dist loadfile
test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The tests against vLLM, SINQ and llama.cpp, each of which has an environment of its own, and the slow tests.
test-engines: test-vllm test-sinq test-llama test-slow

# Every figure in docs/benchmarks.md. A benchmark that fails does not stop the rest.
BENCH := -$(VENV)/bin/python -m benchmarks.
ONE_THREAD := -OMP_NUM_THREADS=1 $(VENV)/bin/python -m benchmarks.
bench: $(VENV)/.bench .venv-sinq/.installed .venv-vllm/installed llama
	$(BENCH)texts
	$(BENCH)limit
	$(BENCH)commands
	$(BENCH)encode_speed
	$(BENCH)reproduce
	$(BENCH)memory
	$(ONE_THREAD)in_memory eval=quick eval.fixtures=false eval.samples=8
	$(BENCH)estimates
	$(BENCH)large
	$(BENCH)large_gguf
	$(BENCH)releases
	$(BENCH)pipeline_speed
	$(BENCH)pipeline_speed --only ranks --calibrator gptq --samples 16
	$(ONE_THREAD)sweep smollm2-360m --folder outputs/bench-sweep
	$(ONE_THREAD)sweep granite --folder outputs/bench-sweep
	$(ONE_THREAD)sharing smollm2 --layers 6
	$(ONE_THREAD)accuracy weights
	$(ONE_THREAD)accuracy activations
	$(ONE_THREAD)accuracy experts
	$(ONE_THREAD)accuracy budget
	for model in smollm2 granite; do for name in schemes recipes gguf; do \
		OMP_NUM_THREADS=1 $(VENV)/bin/python -m benchmarks.$$name $$model --folder outputs/bench-$$model; done; done; true
	for model in smollm2 smollm2-360m granite; do OMP_NUM_THREADS=1 $(VENV)/bin/python -m benchmarks.rivals $$model; done
	$(ONE_THREAD)gguf granite --samples 32 --folder outputs/bench-granite --only auto@iq2_m:best auto@q4_k_m:best \
		$(foreach mix,iq2_xxs iq2_xs iq2_m iq3_xxs iq3_m,$(mix):imatrix,best)
	$(ONE_THREAD)gguf smollm2-1.7b --samples 32 --only $(foreach mix,iq2_xxs iq2_xs iq2_m iq3_xxs iq3_m,$(mix):imatrix,best)
	$(ONE_THREAD)gguf smollm2 --readmes --only iq4_nl:imatrix,best
	$(BENCH)picture outputs/bench-smollm2 outputs/bench-granite
	$(ONE_THREAD)losses recipe=nvfp4 --ablate
	$(ONE_THREAD)tuning int4 --text mix --tokens 250000
	$(ONE_THREAD)awq_speed
	$(ONE_THREAD)vision --recipe nvfp4
	$(ONE_THREAD)mlx_convert --model smollm2 --samples 16 --also hessian
	$(ONE_THREAD)mlx_convert --model granite
	$(ONE_THREAD)sinq_speed --threads 1
	-OMP_NUM_THREADS=1 .venv-vllm/bin/python -m benchmarks.served

install: $(VENV)/.tests

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(PIP) --editable .
	touch $@

# pyproject.toml says why lm_eval is installed apart from its dependencies.
$(VENV)/.tests: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(PIP) --editable ".[test,mlx,sweep,lm-eval]"
	$(PIP) --no-deps --no-compile lm_eval
	touch $@ $(VENV)/.runtime

$(VENV)/.bench: $(VENV)/.tests
	$(PIP) --editable ".[test,mlx,sweep,bench]"
	touch $@

include tests/engines/vllm.mk tests/engines/sinq.mk tests/engines/llama.mk tests/gpu/gpu.mk tests/versions/versions.mk
