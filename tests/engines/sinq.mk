# Stock SINQ has an environment of its own: it needs transformers 4.57, and its wheel patches every Python start.
SINQ_VENV := .venv-sinq

$(SINQ_VENV)/.installed: tests/engines/sinq/requirements.txt
	$(PYTHON) -m venv $(SINQ_VENV)
	SINQ_AUTO_PATCH=0 $(SINQ_VENV)/bin/python -m pip install --quiet --no-deps -r $<
	touch $@

.PHONY: test-sinq
test-sinq: install $(SINQ_VENV)/.installed
	$(VENV)/bin/python -m pytest tests/engines/sinq/compare.py
