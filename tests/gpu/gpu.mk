# The tests and the benchmarks that need a GPU. Where `make gpu-wheels` has left its folder, they run on the machine's
# own Python and those wheels, and nothing is downloaded. Otherwise they run in the project's environment.
WHEELS := .wheels
WHEELS_SITE := .venv-gpu
WHEELS_FOR ?= --python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64

ifeq ($(wildcard $(WHEELS)),)
GPU_PYTHON := $(VENV)/bin/python
test-gpu: install
else
GPU_PYTHON := PYTHONPATH=$(CURDIR)/$(WHEELS_SITE) $(PYTHON)
test-gpu: $(WHEELS_SITE)/installed
endif
ON_GPU := env -u TRITON_INTERPRET -u PRETEND_GPU HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 $(GPU_PYTHON)

.PHONY: test-gpu gpu-wheels
# A part that fails does not stop the rest: time on a GPU is short.
test-gpu:
	@$(ON_GPU) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		f"make test-gpu needs a CUDA GPU, and torch {torch.__version__} sees none.")'
	status=0; \
	OMP_NUM_THREADS=2 $(ON_GPU) -m pytest --numprocesses 4 tests/gpu || status=1; \
	$(ON_GPU) -m benchmarks.gpu_layer || status=1; \
	$(ON_GPU) -m benchmarks.gpu_encode || status=1; \
	exit $$status

# Hydra's parser is pure Python, and is published only as source.
gpu-wheels:
	rm -rf $(WHEELS) $(WHEELS).part
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: $(WHEELS_FOR) --constraint constraints.txt \
		--requirement tests/gpu/wheels.txt --dest $(WHEELS).part
	$(PYTHON) -m pip wheel --quiet --no-deps --constraint constraints.txt antlr4-python3-runtime --wheel-dir $(WHEELS).part
	mv $(WHEELS).part $(WHEELS)
	du -sh $(WHEELS)

$(WHEELS_SITE)/installed: $(wildcard $(WHEELS)/*.whl)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(@D) $^
	touch $@

# A CUDA build of torch brings Triton. Beside a CPU build it goes where only its tests look, since transformers would
# otherwise import it in every run. It exists for Linux alone.
test: $(VENV)/.triton
$(VENV)/.triton: constraints.txt | install
	$(VENV)/bin/pip show --quiet triton 2>/dev/null || \
		$(PIP) --no-deps --upgrade --target $(VENV)/triton "triton; sys_platform == 'linux'"
	touch $@
