# The tests and the benchmark that need a GPU.
.PHONY: test-gpu
test-gpu: install
	@$(VENV)/bin/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		f"make test-gpu needs a CUDA GPU, and torch {torch.__version__} sees none.")'
	env -u TRITON_INTERPRET -u PRETEND_GPU $(VENV)/bin/pytest tests/gpu
	$(VENV)/bin/python -m benchmarks.gpu_encode

# A CUDA build of torch brings Triton. Beside a CPU build it goes where only its tests look, since transformers would
# otherwise import it in every run. It exists for Linux alone.
test: $(VENV)/.triton
$(VENV)/.triton: constraints.txt | install
	$(VENV)/bin/pip show --quiet triton 2>/dev/null || \
		$(PIP) --no-deps --upgrade --target $(VENV)/triton "triton; sys_platform == 'linux'"
	touch $@
