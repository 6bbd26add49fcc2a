# Needs Python 3.10+ and Java 17 or 21. Each target sets up .venv by itself; `make` lists them.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed

# Each worker has a JVM of its own. ARGS="-n 0" runs the tests in one process.
PYTEST := "$(BIN)/pytest" -n 2 --durations 20
# A worker that has finished takes over the other's tests, so that neither core is idle at the end.
LOCAL_TESTS := --dist worksteal tests --ignore tests/integration

export PATH := $(BIN):$(PATH)
export DAGSTER_DISABLE_TELEMETRY := 1

.PHONY: help install demo demo-dbt demo-servers dev events flights subscriptions test test-breadth test-integration test-matrix soak soak-histories soak-queries bench check docs format lock clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-18s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Set up .venv with the locked versions and this package

$(INSTALLED): pyproject.toml requirements.lock
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --constraint requirements.lock uv
	"$(BIN)/uv" pip install --quiet --compile-bytecode --python "$(BIN)/python" --requirement requirements.lock --editable .
	touch $@

demo: $(INSTALLED) ## Run the example pipelines through the sensor, and check them against a full recompute
	@"$(BIN)/python" -m example_project.demo

demo-dbt: $(INSTALLED) ## Maintain a dbt project's tables, and compare them with dbt's own full refresh
	@"$(BIN)/python" -m example_project.dbt_demo

demo-servers: $(INSTALLED) ## Run the example on Kafka, a Spark cluster, a REST catalog and S3, all started on loopback
	"$(BIN)/pytest" -q -s tests/integration/deployed/example.py

dev: $(INSTALLED) ## Open the example in the Dagster UI, with the sensor on
	"$(BIN)/python" -m example_project.land history
	mkdir -p .example/dagster
	cp example_project/dagster.yaml .example/dagster/
	@echo "Starting the UI on http://127.0.0.1:3000"
	DAGSTER_HOME="$(CURDIR)/.example/dagster" "$(BIN)/dagster" dev --workspace workspace.yaml --log-level warning

events: $(INSTALLED) ## Land the next day of playback events, some of them late, for `make dev` to pick up
	@"$(BIN)/python" -m example_project.land playback

flights: $(INSTALLED) ## Land the next day of departures, arrivals and cancellations, likewise
	@"$(BIN)/python" -m example_project.land flights

subscriptions: $(INSTALLED) ## Land the next day of the subscriptions' change feed, likewise
	@"$(BIN)/python" -m example_project.land subscriptions

test: $(INSTALLED) ## Run the tests that need only a local Spark session, in about 10 minutes
	$(PYTEST) $(LOCAL_TESTS) -m "not (breadth or matrix or soak)" $(ARGS)

test-breadth: $(INSTALLED) ## Run the local tests that `make test` leaves out: further cases, and slow tests
	$(PYTEST) $(LOCAL_TESTS) -m "breadth and not (matrix or soak)" $(ARGS)

test-integration: $(INSTALLED) ## Run the tests on real servers and a browser; .ci/run installs what they need
	$(PYTEST) --dist loadfile tests/integration $(ARGS)

test-matrix: $(INSTALLED) ## Run what is too slow for CI: other catalogs and Spark versions, and the longest tests
	"$(BIN)/pytest" -m matrix tests $(ARGS)

soak: soak-histories soak-queries ## Run both of the following; `make -k soak` goes on after the first fails

soak-histories: $(INSTALLED) ## Run many random histories of every strategy against a full recompute
	"$(BIN)/pytest" -n 2 -m soak tests/test_histories.py $(ARGS)

soak-queries: $(INSTALLED) ## Run 3,000 random queries against the plain query; CASES=100/7 runs one again
	"$(BIN)/python" -m tests.random_queries $(CASES)

bench: $(INSTALLED) ## Run the benchmarks, for hours; ARGS=pipeline runs one, and ARGS=--help lists them
	"$(BIN)/python" -m benchmarks $(ARGS)

check: $(INSTALLED) ## Check lint, format, types and import layers
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: $(INSTALLED) ## Build the manual into site/; a broken link or anchor fails
	"$(BIN)/mkdocs" build --strict

format: $(INSTALLED) ## Fix what ruff can fix
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

# The source package of dbt's parser downloads a binary while it builds, so only its wheels are taken.
lock: ## Bring requirements.lock in line with pyproject.toml; ARGS=--upgrade takes newer versions
	uv pip compile pyproject.toml --quiet --group dev --universal --python-version 3.10 \
		--only-binary dbt-core-experimental-parser --no-annotate --custom-compile-command "make lock" --output-file requirements.lock $(ARGS)

clean: ## Delete the example's warehouse and Dagster history
	rm -rf .example
