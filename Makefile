.PHONY: demo test test-slow test-system test-system-faults test-system-rest test-hub test-engines test-long lint bench

demo: venv/.installed
	venv/bin/loftnn train gpt --nproc 3

TWO_AT_ONCE = venv/bin/pytest -n 2 --dist worksteal

test: venv/.installed
	$(TWO_AT_ONCE) -m "not slow and not system and not hub and not engines and not long"

test-slow: venv/.installed
	$(TWO_AT_ONCE) -m "slow and not long"

# The fault tests mostly wait, and each of the others keeps the cores busy by itself.
test-system: test-system-faults test-system-rest

test-system-faults: venv/.installed
	$(TWO_AT_ONCE) -m "system and faults and not long"

test-system-rest: venv/.installed
	venv/bin/pytest -m "system and not faults and not long"

test-hub: venv/.installed
	venv/bin/pytest -m "hub and not long"

test-engines: venv/.installed
	scripts/test-engines.sh

# CI has no time for these. Run them before a release.
test-long: venv/.installed
	$(TWO_AT_ONCE) -m "long and not system and not hub"
	venv/bin/pytest -m "long and (system or hub)"

lint: venv/.installed
	venv/bin/pip install --quiet --editable '.[lint]'
	venv/bin/ruff check .
	venv/bin/ruff format --check .
	venv/bin/mypy
	venv/bin/lint-imports

# For one cell: make bench CELLS=edge/lora
bench: venv/.installed
	venv/bin/python benchmarks/pretrained.py $(CELLS)

venv/.installed: pyproject.toml
	./setup.sh
