# The oldest and the newest torch and transformers that pyproject.toml allows. Each pair has an environment of its own,
# which borrows all else from the project's.
VERSION_SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
VERSION_TESTS ?= tests/layerwise tests/calibrators/test_triton.py

.PHONY: test-versions test-oldest test-newest
test-versions: test-oldest test-newest

# The borrowed huggingface_hub announces a pytest plugin that the oldest one lacks.
test-oldest test-newest: test-%: install .venv-%/installed
	OMP_NUM_THREADS=1 PYTEST_ADDOPTS="-p no:huggingface_hub" .venv-$*/bin/python -m pytest -m "not real" $(VERSION_TESTS)

.venv-%/installed: tests/versions/%.txt | install
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(VENV)/bin/python $(VERSION_SITE) > "$$($(@D)/bin/python $(VERSION_SITE))/project.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@
