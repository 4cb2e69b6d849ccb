# Each target creates the environment that it needs, from the pins in requirements/.
PYTHON ?= python3

PYTHON312 ?= python3.12

SEED ?= 1
DEVICE ?= cpu
WHEELHOUSE = wheelhouse
MACHINE = x86_64
GSM8K ?= openai/gsm8k:main:test
BENCHMARK = $(if $(filter cpu,$(DEVICE)),.venv-dev/bin/python,$(PYTHON)) -m benchmarks
# Work stealing keeps both processes busy to the end, though a few tests take a hundred times the usual.
PYTEST = python -m pytest --numprocesses 2 --dist worksteal
# Gradients against transformers under TP, SP and CP, a GRPO run against plain torch, and a run that learns.
FAST_SYSTEM_TESTS = tests/st/engine/test_layouts.py::test_default_settings \
	'tests/st/loops/test_on_policy.py::test_grpo[pp2-dp2]' tests/st/loops/test_learning.py
# These fuzz, search or wait, and take as long as the other unit tests together.
LONG_UNIT_TESTS = hardware data/test_input_properties.py memory/test_plan.py commands/test_foreign_text.py \
	config/test_files.py config/test_load.py config/test_unknown_keys.py commands/test_check.py \
	rewards/test_services.py rewards/test_grader.py agents/tools/test_mcp.py agents/test_endpoint.py \
	tracking/test_report.py data/test_real_templates.py

.PHONY: demo demo-agent test test-fast lint benchmark rehearse demo-env dev-env test-slow test-vllm test-gpu test-npu test-megatron-0.21 random-layouts random-kills
.PHONY: test-gpu-simulated test-npu-simulated wheelhouse install-wheelhouse

demo: .venv-demo/.ready
	. .venv-demo/bin/activate && python cli/train_grpo.py --config-name grpo_smollm2_135m_cpu

# A seed always gives the same rows, so a second call resumes each run or says that it has finished.
demo-agent: .venv-demo/.ready
	.venv-demo/bin/python examples/orders.py runs/demo_agent/seed_$(SEED)/data $(SEED)
	. .venv-demo/bin/activate && python cli/train_sft.py --config-name sft_smollm2_135m_agent_cpu megatron_training.seed=$(SEED)
	. .venv-demo/bin/activate && python cli/train_grpo.py --config-name grpo_smollm2_135m_agent_cpu megatron_training.seed=$(SEED)

test: dev-env
	. .venv-dev/bin/activate && $(PYTEST)

test-fast: dev-env
	. .venv-dev/bin/activate && $(PYTEST) $(FAST_SYSTEM_TESTS) tests/ut $(LONG_UNIT_TESTS:%=--ignore tests/ut/%)

test-vllm:
	tests/with_vllm_cpu.sh

test-slow: dev-env
	. .venv-dev/bin/activate && python -m pytest -m slow

random-layouts random-kills: random-%: dev-env
	. .venv-dev/bin/activate && python -m tests.soak.random_$*

# These two use the active environment, since its torch must suit the device, and any installed wheelhouse.
test-gpu test-npu: test-%:
	PYTHONPATH=$(abspath $(WHEELHOUSE))/site$${PYTHONPATH:+:$$PYTHONPATH} \
		$(PYTHON) -m tests.hardware $(subst gpu,cuda,$*) --report $(or $(REPORT),$*-report.txt) $(ARGS)

test-gpu-simulated test-npu-simulated: test-%-simulated: dev-env
	.venv-dev/bin/python -m simulator $(subst gpu,cuda,$*) \
		-m tests.hardware $(subst gpu,cuda,$*) --report $(or $(REPORT),simulated-$*-report.txt) $(ARGS)

wheelhouse: dev-env
	.venv-dev/bin/python -m tests.hardware.wheelhouse --folder $(WHEELHOUSE) --machine $(MACHINE) $(HAVE:%=--have %)

# Into a folder of its own, so the machine's environment stays as it is.
install-wheelhouse:
	rm -rf $(WHEELHOUSE)/site
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(WHEELHOUSE)/site $(WHEELHOUSE)/*.whl

# On an accelerator this uses the active environment too.
benchmark: $(if $(filter cpu,$(DEVICE)),dev-env)
	$(BENCHMARK).planning
	$(BENCHMARK).context_traffic
	$(BENCHMARK).judge
	$(BENCHMARK).throughput --device $(DEVICE)
	$(BENCHMARK).lora --device $(DEVICE)
	$(BENCHMARK).packing --device $(DEVICE) --data $(GSM8K)
	$(BENCHMARK).forest --device $(DEVICE)
	$(BENCHMARK).hybrid --device $(DEVICE)
	$(BENCHMARK).long_tail --device $(DEVICE)
	$(BENCHMARK).routing_replay --device $(DEVICE)

rehearse: dev-env
	.venv-dev/bin/python -m benchmarks.rehearsal --all

test-megatron-0.21: .venv-megatron-0.21/.ready
	. .venv-megatron-0.21/bin/activate && $(PYTEST)

lint: dev-env
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

demo-env dev-env: %-env: .venv-%/.ready

.venv-demo/.ready .venv-dev/.ready: requirements/demo.txt pyproject.toml setup.py

# The stamp comes last, so an interrupted installation starts again from nothing.
.venv-demo/.ready .venv-dev/.ready: .venv-%/.ready: requirements/%.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint requirements/demo.txt torch
	$(@D)/bin/python -m pip install --quiet --requirement requirements/$*.txt
	$(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

.venv-megatron-0.21/.ready: requirements/demo.txt requirements/dev.txt requirements/megatron-0.21.txt
	$(PYTHON312) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement requirements/dev.txt
	$(@D)/bin/python -m pip install --quiet --requirement requirements/megatron-0.21.txt
	$(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
