PYTHON ?= python3
BIN := .venv/bin
# Looked for at each use, since choosing torch may fetch it.
UV = $(shell PATH="$$PATH:$(BIN):.venv/uv/bin" command -v uv)
# uv does not read pip's settings. Behind a mirror that only those name, use `make PIP_INSTALL='.venv/bin/pip install'`.
PIP_INSTALL ?= $(if $(UV),$(UV) pip install --python $(BIN)/python --compile-bytecode,$(BIN)/pip install)
PINNED := --quiet --constraint constraints.txt
GPU_PACKAGES := ./cluster/faiss-gpu torch torchvision
# Each of the two processes keeps to one core.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install install-dev install-gpu demo test test-all chaos quality ablations analysis recipes uses travel-time bench scale lint constraints

install: .venv/installed

install-dev: .venv/installed-dev

# torch's default build brings 5 GB of CUDA. Its CPU build lies on an index of its own, which uv knows.
# WITH_CUDA=1 takes the default build even without a GPU, for the tests on fake CUDA tensors.
.venv/torch-chosen: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "garner-ray needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@if test -z "$(WITH_CUDA)" && ! command -v nvidia-smi >/dev/null && ! $(BIN)/pip show --quiet torch 2>/dev/null; then \
		$(if $(UV),,$(BIN)/pip install --quiet --target .venv/uv uv &&) $(or $(UV),.venv/uv/bin/uv) pip install \
			--python $(BIN)/python --compile-bytecode --torch-backend cpu $(PINNED) torch torchvision 2>/dev/null \
		|| echo "torch's CPU build cannot be had here, so its default build is installed, with CUDA's libraries."; fi
	@touch $@

.venv/installed: pyproject.toml .venv/torch-chosen
.venv/installed-dev: pyproject.toml .venv/torch-chosen
.venv/installed-dev: EXTRAS := [dev,dgl,transformers]
.venv/installed .venv/installed-dev:
	$(PIP_INSTALL) $(PINNED) --editable '.$(EXTRAS)'
	@# The two FAISS packages own the same files. If the real faiss-cpu has joined faiss-gpu, faiss-gpu is put back alone.
	@if $(BIN)/pip show --quiet faiss-gpu 2>/dev/null && ! $(BIN)/pip show faiss-cpu | grep '^Version: .*+gpu$$' >/dev/null; then \
		$(MAKE) --old-file=.venv/installed install-gpu; fi
	@touch .venv/installed $@

# The dry run comes first, so that nothing is removed unless its replacement can be had.
# It asks nothing of this machine's GPUs, so a login node that has none can install for nodes that do.
install-gpu: WITH_CUDA := 1
install-gpu: .venv/installed
	@test "$$(uname -sm)" = "Linux x86_64" || { echo "faiss-gpu is built for Linux x86_64 only, and this is $$(uname -sm)." \
		"FAISS and torch are left as they are, and the kNN search runs on CPUs." \
		"To encode and train on a GPU, install a CUDA build of torch and torchvision from pytorch.org." >&2; exit 1; }
	$(BIN)/pip install --dry-run $(PINNED) $(GPU_PACKAGES)
	$(BIN)/pip uninstall --quiet --yes faiss-cpu faiss-gpu $$($(BIN)/pip freeze | sed -n 's/==.*+cpu$$//p')
	$(BIN)/pip install $(PINNED) $(GPU_PACKAGES)

demo: install
	$(BIN)/garner demo

# With no model in reach, a test that needs a download fails here, and not only on a new machine.
test: install-dev
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv/no-models $(PYTEST) -m 'not slow and not chaos'

test-all: test
	$(PYTEST) -m 'slow and not chaos'

chaos: install-dev
	$(BIN)/pytest tests/chaos tests/cluster/test_slurm.py -m '' --verbose

# DATA is a folder laid out as docs/evaluation.md says.
quality: install-dev
	$(BIN)/python -m benchmarks.quality $(DATA)

ablations: install-dev
	$(BIN)/python -m benchmarks.quality.photos $(DATA)

analysis: install-dev
	$(BIN)/python -m benchmarks.analysis $(DATA)

recipes: install-dev
	$(BIN)/python -m benchmarks.recipes $(DATA)

uses: install-dev
	$(BIN)/python -m benchmarks.uses $(DATA)

travel-time: install-dev
	$(eval WORK := $(shell mktemp -d))
	$(BIN)/garner run --store $(WORK) --city manhattan --roads $(DATA)/manhattan/roads.gpkg --no-images
	$(BIN)/garner export --store $(WORK) --table module --out $(WORK)/module.safetensors
	$(BIN)/garner export --store $(WORK) --table roads --out $(WORK)/roads.parquet
	$(BIN)/python examples/travel_time.py $(WORK)/module.safetensors $(WORK)/roads.parquet $(DATA)/manhattan/speeds.csv
	rm -r $(WORK)

bench: install-dev
	$(PIP_INSTALL) $(PINNED) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(DATA)

scale: install-dev
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.worker_memory

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. torch 2.10 is the last whose default build has code for V100.
constraints:
	printf 'torch==2.10.0\nray==2.61.0\n' | uv pip compile pyproject.toml --constraint - --all-extras --universal \
		--python-version 3.11 --no-header --no-annotate --quiet --output-file constraints.txt
