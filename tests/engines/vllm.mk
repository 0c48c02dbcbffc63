# vLLM, on a CPU, against our exports. Its environment borrows torch, transformers and pytest from the project's.
VLLM_VENV := .venv-vllm
VLLM_SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# It gets a process of its own, since an engine that fails to start leaves its process groups behind.
VLLM_FAMILIES := tests/engines/vllm/test_families.py

.PHONY: test-vllm test-vllm-quick
test-vllm: install $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/python -m pytest tests/engines/vllm --ignore $(VLLM_FAMILIES)
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/python -m pytest $(VLLM_FAMILIES)

test-vllm-quick: install $(VLLM_VENV)/installed
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/python -m pytest tests/engines/vllm -m quick

$(VLLM_VENV)/installed: tests/engines/vllm/requirements.txt | install
	$(PYTHON) -m venv --clear $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-deps --no-compile --requirement $<
	$(VENV)/bin/python $(VLLM_SITE) > "$$($(VLLM_VENV)/bin/python $(VLLM_SITE))/project.pth"
	touch $@
