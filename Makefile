PYTHON ?= python3
VENV := .venv
GPU_VENV := .venv-gpu
TUNIX_VENV := .venv-tunix
CLIENTS_VENV := .venv-clients
KERNELS := $(wildcard jspec/cpu/src/*)
PYTEST := -m pytest -q -n 2 --dist worksteal

# The newest JAX and Tunix need Python 3.12 or later. Set GPU_PYTHON if none is found.
GPU_PYTHON ?= $(shell for python in $(PYTHON) python3.14 python3.13 python3.12 \
	$${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.*/bin/python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
	&& echo $$python && break; done)

.PHONY: demo test test-slow test-checkpoints test-speculators test-tunix lint compile-gpu \
	test-newest-jax wheel-check oldest-transformers demo-check kernel-builds test-arm64 lock \
	environments test-clients test-ray

demo: $(VENV)/.base
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST)

# The longest tests, and the further cases of those that compile a program for each.
test-slow: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) -m 'slow and not tunix'

# Downloads four real models, 2 GB in all, and compares their tokens with transformers'.
test-checkpoints: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) -m hub

# Opens heads that jspec saved in the speculators package, and compares their logits.
test-speculators: $(VENV)/.dev
	VENV=$(VENV) bash .ci/try-speculators

# Runs the Ray example on a cluster that is bound to 127.0.0.1 and contacts no other host.
test-ray: $(VENV)/.dev
	VENV=$(VENV) bash .ci/try-ray

# Serves a real model with tools, 3 GB, to the OpenAI Agents SDK, LiteLLM, inspect-ai and verifiers.
test-clients: $(VENV)/.dev $(CLIENTS_VENV)/.ready
	VENV=$(VENV) CLIENTS_VENV=$(CLIENTS_VENV) bash .ci/try-clients

# Trains with Tunix's own learner. The import comes first, since without Tunix the tests would only
# be skipped. Tunix and Qwix warn thousands of times about their own use of Flax.
test-tunix: $(TUNIX_VENV)/.ready
	$(NO_TPU) $(TUNIX_VENV)/bin/python -c 'import jspec.integrations.tunix'
	$(NO_TPU) $(TUNIX_VENV)/bin/python $(PYTEST) -m tunix -W ignore::DeprecationWarning \
		tests/integrations/test_tunix*.py tests/test_docs.py tests/examples

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(KERNELS) tests/cpu/*.cc

# Moves constraints.txt to the newest versions that pyproject.toml allows. Run CI afterwards.
lock: $(VENV)/.base
	$(VENV)/bin/pip install -q uv
	$(VENV)/bin/uv pip compile -q --upgrade --universal --python-version 3.11 --no-annotate \
		--extra test --extra reference --extra lint --custom-compile-command 'make lock' \
		pyproject.toml -o constraints.txt

# Without these, libtpu would look for a cloud's metadata server.
NO_TPU := TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \
	TPU_WORKER_ID=0 JAX_PLATFORMS=cpu

# What leans on JAX's experimental or private parts, or on its numerics.
VERSION_BOUND := tests/pallas tests/rules tests/sgl tests/test_pinned.py tests/test_verification.py \
	tests/decode/test_generate.py tests/engine/test_compile.py tests/llm/test_submit.py \
	tests/models/attention/test_attention.py tests/models/attention/test_packed_attention.py \
	tests/models/layers/test_experts.py tests/models/weights/test_quantize.py
# `make test` runs the rest of packed attention's suite.
ONLY_MOSAIC := -k 'not test_packed_attention.py or hopper or tpu-mixed or on_a_tpu'
# It takes minutes with the newest JAX. `make test-slow` runs it.
EVERY_TRIAL := tests/pallas/test_trial.py::test_every_kernel_has_a_trial_that_a_sound_one_passes_once

# With the newest JAX: compiles for GPUs and a TPU with no device, and runs those tests, with
# one case of each that has many.
compile-gpu: $(GPU_VENV)/.tpu
	$(NO_TPU) $(GPU_VENV)/bin/python $(PYTEST) -m compile -rsfE
	$(NO_TPU) $(GPU_VENV)/bin/python $(PYTEST) $(VERSION_BOUND) $(ONLY_MOSAIC) \
		-m 'not compile and not further_case' --deselect $(EVERY_TRIAL)

# Every test that needs neither PyTorch nor a download. CI has no time for it.
test-newest-jax: $(GPU_VENV)/.tpu
	$(NO_TPU) $(GPU_VENV)/bin/python $(PYTEST) -m 'not compile and not hub and not ray and not speculators and not tunix'

wheel-check:
	PYTHON=$(PYTHON) bash .ci/try-installing

# Runs `make demo` in a fresh clone, on the oldest and the newest Python that can be found.
demo-check:
	bash .ci/try-demo

# Builds the CPU kernels with GCC, Clang and for arm64, and tests them under the address sanitizer.
kernel-builds: $(VENV)/.dev
	VENV=$(VENV) bash .ci/try-kernel-builds

# Runs the kernels' tests on an emulated arm64. It needs Debian, root, and some minutes.
test-arm64: $(VENV)/.dev
	VENV=$(VENV) bash .ci/try-arm64

oldest-transformers: $(VENV)/.dev
	VENV=$(VENV) bash .ci/try-oldest-transformers

# One after another, because each install builds the CPU kernels in place.
environments:
	$(MAKE) $(VENV)/.dev
	$(MAKE) $(GPU_VENV)/.tpu
	$(MAKE) $(TUNIX_VENV)/.ready

$(VENV)/.base: pyproject.toml constraints.txt setup.py $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(VENV)/bin/pip install -q -c constraints.txt -e '.[test,reference,lint]'
	touch $@

# The extra holds transformers back and needs a newer Python, so it can't share .venv.
$(TUNIX_VENV)/.ready: pyproject.toml setup.py $(KERNELS)
	@test -n "$(GPU_PYTHON)" || { echo "Set GPU_PYTHON to Python 3.12 or later."; exit 1; }
	$(GPU_PYTHON) -m venv $(TUNIX_VENV)
	$(TUNIX_VENV)/bin/pip install -q -e '.[tunix]' hypothesis pytest pytest-xdist
	$(TUNIX_VENV)/bin/pip check
	touch $@

$(CLIENTS_VENV)/.ready:
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/pip install -q uv
	$(CLIENTS_VENV)/bin/uv pip install -q -p $(CLIENTS_VENV) openai-agents litellm inspect-ai verifiers
	touch $@

$(GPU_VENV)/.ready: pyproject.toml
	@test -n "$(GPU_PYTHON)" || { echo "Set GPU_PYTHON to Python 3.12 or later."; exit 1; }
	$(GPU_PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install -q -U -e '.[test]' 'jax[cuda13-local]' nvidia-cuda-nvcc absl-py
	touch $@

# Not every machine can install libtpu. The version is held, or pip would look for an older JAX.
$(GPU_VENV)/.tpu: $(GPU_VENV)/.ready
	$(GPU_VENV)/bin/pip install -q "$$($(GPU_VENV)/bin/pip freeze | sed -n 's/^jax==/jax[tpu]==/p')" \
		&& touch $@ || echo "WARNING: no libtpu, so nothing will be compiled for a TPU."
