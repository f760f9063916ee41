PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.installed
CORE := .venv/.core-installed
PARTS := protocol bus agents simulator conformance coding gateway cli
LINKS := .cache/types
NODE_TOOLS := tools/javascript
CLIENT := clients/typescript

.PHONY: demo test test-all test-editors test-old-nats lint types javascript layers docs coverage schema bench venv nats-server

demo: $(CORE)
	$(BIN)/roomlog demo

test: $(VENV) nats-server
	$(BIN)/pytest -n 4 --dist worksteal -m "not heavy"

# The tests that `make test` leaves out.
test-all: $(VENV) nats-server $(CLIENT)/dist/index.js
	sh tools/install_heavy.sh
	@$(PYTHON) tools/unpack_debian.py promtool --packages prometheus
	@$(PYTHON) tools/unpack_debian.py nginx
	$(BIN)/pytest -n 3 --dist worksteal -m heavy
	$(MAKE) test-old-nats
	sh tests/coding/editors/run.sh -m "editors and quick" tests/coding/editors

# The real coding agents' editors, against a scripted model. It needs Linux, and Node 20 with npm.
test-editors: $(VENV)
	sh tools/install_heavy.sh
	sh tests/coding/editors/run.sh tests/coding/editors

# Debian stable's nats-server is supported as a single server only: its clusters lose entries.
test-old-nats: $(VENV)
	server=$$($(BIN)/python tools/nats_servers.py --stable) && "$$server" --version && \
		ROOMLOG_NATS_SERVER=$$server $(BIN)/pytest -n 4 -m "not heavy" \
		-k "(nats or jetstream) and not cluster" tests/bus

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The parts install as roomlog.*, but the checkout has no roomlog/ folder for mypy to find.
# It runs beside the links, or agents/ would hide the OpenAI Agents SDK.
types: $(VENV)
	@mkdir -p $(LINKS)/roomlog
	@for part in $(PARTS); do \
		[ -L $(LINKS)/roomlog/$$part ] || ln -s ../../../$$part $(LINKS)/roomlog/$$part; done
	cd $(LINKS) && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache -p roomlog

# Lints and type-checks the dashboard and the TypeScript client. It needs Node 20 with npm.
javascript: $(NODE_TOOLS)/node_modules/.package-lock.json $(CLIENT)/dist/index.js
	$(NODE_TOOLS)/node_modules/.bin/biome ci --error-on-warnings --config-path $(NODE_TOOLS) \
		gateway/dashboard/static/*.js $(CLIENT)/src tests/clients/programs examples/any_language/*.mjs
	$(NODE_TOOLS)/node_modules/.bin/tsc -p $(NODE_TOOLS)

$(CLIENT)/dist/index.js: $(wildcard $(CLIENT)/src/*.ts) $(CLIENT)/tsconfig.json \
		$(NODE_TOOLS)/node_modules/.package-lock.json
	rm -rf $(@D)
	$(NODE_TOOLS)/node_modules/.bin/tsc -p $(CLIENT)
	cp LICENSE $(@D)

$(NODE_TOOLS)/node_modules/.package-lock.json: $(NODE_TOOLS)/package-lock.json
	@command -v npm >/dev/null || sh tools/install_heavy.sh
	cd $(NODE_TOOLS) && npm ci --no-audit --no-fund

layers: $(VENV)
	$(BIN)/python tools/check_layers.py

# The vectors and the tests beside them must reach every branch of the rules.
coverage: export COVERAGE_FILE := .cache/coverage
coverage: $(VENV)
	@mkdir -p .cache
	$(BIN)/coverage run --branch --source=protocol -m pytest -q tests/specs -k "not schema"
	$(BIN)/coverage report --show-missing --skip-covered --precision=2 --fail-under=100

# Any warning fails it, such as a broken link or anchor. -E: a link can break in an unchanged page.
docs: $(VENV)
	$(BIN)/python -m sphinx -q -W -E -c docs -d .cache/doctrees . build/docs

schema: $(VENV)
	$(BIN)/python tools/generate_schema.py

# For example: make bench BENCH="lease tasks --no-save"
bench: $(VENV) nats-server
	@$(PYTHON) tools/unpack_debian.py etcd --packages etcd-server
	@$(PYTHON) tools/unpack_debian.py redis-server --packages redis-server redis-tools
	$(BIN)/pip install --quiet --disable-pip-version-check -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py $(BENCH)

venv: $(VENV)

nats-server: $(VENV)
	@$(BIN)/python tools/nats_servers.py

# CORE is roomlog and its dependencies, and VENV adds the development packages. An environment that
# exists is only topped up. roomlog is always reinstalled, as its list of packages may have changed.
$(VENV): DEVELOPMENT := -r requirements-dev.txt
$(CORE) $(VENV): requirements-dev.txt pyproject.toml
	@[ -x $(BIN)/python ] || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"roomlog needs Python 3.11 or later: try make PYTHON=python3.11")'
	[ -x $(BIN)/pip ] || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c requirements-dev.txt $(DEVELOPMENT) -e .
	@touch $(CORE) $@
