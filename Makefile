.PHONY: demo test test-system test-engines lint bench

demo: venv/.installed
	venv/bin/loftnn train gpt --nproc 3

test: venv/.installed
	venv/bin/pytest -n 2 -m "not system and not engines"

test-system: venv/.installed
	venv/bin/pytest -m system

test-engines: venv/.installed
	scripts/test-engines.sh

lint: venv/.installed
	venv/bin/pip install --quiet --editable '.[lint]'
	venv/bin/ruff check .
	venv/bin/ruff format --check .
	venv/bin/mypy
	venv/bin/lint-imports

# For one cell: make bench CELLS=edge/gpt
bench: venv/.installed
	venv/bin/pip install --quiet --editable '.[bench]'
	venv/bin/python benchmarks/slow_links.py $(CELLS)

venv/.installed: pyproject.toml
	./setup.sh
