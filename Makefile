PYTHON ?= python3.11
BIN := .venv/bin

.PHONY: setup demo test test-quick test-cluster test-clients lint constraints bench chaos

setup: .venv/.installed

# uv installs in seconds what takes pip minutes. Without bytecode, each start is three times slower.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python examples/flights/unpack.py
	$(BIN)/shardmill run examples/flights/pipeline.yaml $(ARGS)

# The light install for training on JAX. It is kept apart because TensorFlow imports JAX wherever it finds it.
.venv-jax/.installed: infra/jax-requirements.txt constraints.txt pyproject.toml | setup
	test -x .venv-jax/bin/python || $(PYTHON) -m venv .venv-jax
	$(BIN)/uv pip install --quiet --python .venv-jax/bin/python --compile-bytecode --requirement $<
	$(BIN)/uv pip install --quiet --python .venv-jax/bin/python --no-deps --editable .
	touch $@

# Whole files to each process, because a file's tests share its slow fixtures. `ARGS=-n0` runs one process.
test: setup .venv-jax/.installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-quick: setup
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m 'not (server or browser or training)' $(ARGS)

ENGINE ?= flink

.cluster/%-jars/.fetched: infra/runners/%-pom.xml
	rm -rf $(@D)
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory=$(CURDIR)/$(@D)
	touch $@

.cluster/flink/.fetched: | setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) apache-flink-libraries==2.1.3
	touch $@

# Beam's servers listen on every interface, so they get a network that has only loopback.
test-cluster: setup .cluster/$(ENGINE)-jars/.fetched $(if $(filter flink,$(ENGINE)),.cluster/flink/.fetched)
	SHARDMILL_TEST_ENGINE=$(ENGINE) unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh \
		$(BIN)/python -m pytest tests/cluster/cluster_checks.py $(ARGS)

.venv-clients/.installed: tests/clients/requirements.txt | setup
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirement $<
	touch $@

test-clients: setup .venv-clients/.installed
	$(BIN)/python -m pytest tests/clients/client_checks.py $(ARGS)

chaos: setup
	$(BIN)/python -m tests.chaos $(or $(KILLS),50)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins whatever is installed now.
constraints:
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable | grep -vE '^pip==' > constraints.txt

# Ray and the other peers are compared with, and are no dependencies, so they have environments of their own.
.venv-ray/.installed .venv-peers/.installed: .venv-%/.installed: benchmarks/peers/%-requirements.txt | setup
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode --requirement $<
	touch $@

# Only the environments that the chosen sections use are installed. No ARGS means all sections.
if_chosen = $(if $(filter $(1),$(or $(ARGS),$(1))),$(2))

bench: setup $(call if_chosen,peers,.venv-ray/.installed) $(call if_chosen,polars% quality% flattery% tuning% importance% text% clicks clicks:%,.venv-peers/.installed)
	$(BIN)/python benchmarks/run.py $(ARGS)
