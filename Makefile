# Each target but gpu-check makes the virtual environment that it needs.
PYTHON ?= python3
SIMULATE = tests/simgpu/run
IN_VENV = PATH="$(CURDIR)/.venv/bin:$$PATH"
# Two workers of one thread each: the tests' models are tiny.
WORKERS ?= 2
PYTEST_ON_CPU = -m pytest -m "not cuda" -n $(WORKERS) --dist loadfile --timeout 900

.PHONY: demo demo-simulated test test-fast test-cpu test-cuda test-oldest test-oldest-lightning lint bench bench-all \
	gpu-check gpu-check-simulated test-versions test-watching-oldest test-transformers-4

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

demo-simulated: .venv/installed
	$(IN_VENV) $(SIMULATE) python examples/demo.py

test: test-cpu test-cuda

# The CPU tests that need no browser, compiler, large model or second process.
test-fast: .venv/installed
	$(IN_VENV) CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 python $(PYTEST_ON_CPU) -m "not cuda and not slow"

test-cpu: .venv/installed
	$(IN_VENV) CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 python $(PYTEST_ON_CPU)

# Only the marks that this machine can serve are selected, so that a skip always means that something is missing.
test-cuda: .venv/installed
	$(IN_VENV) OMP_NUM_THREADS=1 $(SIMULATE) --if-no-gpu sh -c \
		'if [ -n "$$SIMGPU" ]; then other=physical; else other=simulator; fi; \
		python -m pytest -m "cuda and not $$other" --timeout 900'

# The oldest torch, Lightning and Python that pyproject.toml allows. The simulator cannot run that torch.
OLDEST_PYTHON ?= python3.10
test-oldest: .venv-oldest/installed
	PATH="$(CURDIR)/.venv-oldest/bin:$$PATH" CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 python $(PYTEST_ON_CPU)

# The oldest Lightning alone, laid over the usual environment. The slow tests of host memory do not depend on it.
test-oldest-lightning: .venv/oldest-lightning/installed
	$(IN_VENV) PYTHONPATH="$(CURDIR)/.venv/oldest-lightning" OMP_NUM_THREADS=1 \
		python $(PYTEST_ON_CPU) tests/every_callback tests/gpu_stats --ignore tests/gpu_stats/test_host_memory.py

# The last transformers 4, laid over the usual environment in the same way. MARKS=cuda runs on the simulator.
# The newer hub client has a plugin for pytest, which cannot be loaded under the older one.
MARKS ?= not cuda
test-transformers-4: .venv/transformers-4/installed
	$(IN_VENV) PYTHONPATH="$(CURDIR)/.venv/transformers-4/site-packages" OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(if $(filter not,$(MARKS)),CUDA_VISIBLE_DEVICES=,$(SIMULATE)) \
		python -m pytest -p pytest_timeout -m "$(MARKS)" --timeout 900 tests/hugging_face

# Watching a step leans on torch's inner workings, which change from release to release.
WATCHING = tests/watching tests/flops tests/memory tests/embedding tests/loops/test_only_watches.py
test-watching-oldest: .venv-oldest/installed
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 python $(PYTEST_ON_CPU) $(WATCHING)

test-watching-%: .venv-torch-%/installed
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 python $(PYTEST_ON_CPU) $(WATCHING)

# Torch 2.11 is the oldest that the simulator can run.
test-versions: test-watching-oldest test-watching-2.8 test-watching-2.10 .venv-torch-2.11/installed
	PATH="$(CURDIR)/.venv-torch-2.11/bin:$$PATH" $(SIMULATE) $(MAKE) gpu-check PYTHON=python

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

# On a real GPU, or else on eight simulated ones. ARGS="--device cpu" measures a CPU run.
# CPU runs take turns on threads, and with a heap for each thread two equal runs differ by more than we cost.
bench: .venv/installed
	$(IN_VENV) OMP_NUM_THREADS=1 MALLOC_ARENA_MAX=1 SIMGPU_COUNT=8 \
		$(SIMULATE) --if-no-gpu python -m benchmarks.overhead $(ARGS)

# A missed target fails the run, but only once the other benchmarks have had their turn.
bench-all: bench
	status=0; for name in short_run sampling watching flop_counts memory_trace ranks rank_times soak report_scale many_runs trace_files \
			after_trace estimate_accuracy estimate_plain estimate_sweep estimate_published estimate_scale \
			tensorboard_view hugging_face; do \
		$(IN_VENV) $(SIMULATE) --if-no-gpu python -m benchmarks.$$name || status=1; done; \
	$(IN_VENV) python -m benchmarks.healthy && exit $$status

# Installs nothing: it uses the packages that PYTHON already has. It ends within 8 minutes.
gpu-check:
	@$(PYTHON) -c 'import importlib.util as u, sys; \
		lacks = [name for name in ("torch", "lightning", "msgspec", "rich", "wrapt", "pytest") if not u.find_spec(name)]; \
		lacks and sys.exit(sys.executable + " lacks " + ", ".join(lacks) + ": run make gpu-check PYTHON=<one with them>")'
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-check-simulated: .venv/installed
	$(IN_VENV) $(SIMULATE) $(MAKE) gpu-check PYTHON=python

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -e ".[tensorboard,report]"
	touch $@

.venv/installed: pyproject.toml tests/constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -c tests/constraints.txt -e ".[test,lint]"
	touch $@

.venv-oldest/installed: pyproject.toml tests/constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -c tests/constraints-oldest.txt -e ".[test]"
	touch $@

# Each torchvision needs one torch, and naming it saves pip a long search.
TORCHVISION_2.8 = 0.23
TORCHVISION_2.10 = 0.25
TORCHVISION_2.11 = 0.26
.PRECIOUS: .venv-torch-%/installed
.venv-torch-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install "torch==$*.*" "torchvision==$(TORCHVISION_$*).*" -e ".[test]"
	touch $@

.venv/oldest-lightning/installed: .venv/installed tests/constraints-oldest.txt
	.venv/bin/python -m pip install --upgrade --no-deps --target $(@D) -c tests/constraints-oldest.txt \
		lightning pytorch-lightning jsonargparse setuptools
	touch $@

# Only what lies in a folder of this name counts as a library, and not as the user's code.
.venv/transformers-4/installed: .venv/installed
	.venv/bin/python -m pip install --upgrade --no-deps --target $(@D)/site-packages \
		"transformers==4.57.*" "huggingface-hub==0.36.*" "tokenizers==0.22.*" "datasets==5.0.*"
	touch $@
