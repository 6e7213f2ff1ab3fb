PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# The oldest generator that we support, since generated code refuses an older protobuf runtime.
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc --proto_path=protos
PROTOS := $(wildcard protos/localsgd_protos/*.proto)

.PHONY: demo test test-all lint protos docs

demo: .venv/installed
	$(BIN)/localsgd demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 -m "not slow and not compose"

test-all: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2

lint: .venv/installed-dev .venv-protoc/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@out=$$(mktemp -d) && $(PROTOC) --python_out=$$out --pyi_out=$$out $(PROTOS) && \
	for file in $$out/localsgd_protos/*; do \
	  cmp $$file protos/localsgd_protos/$${file##*/} || { echo "stale: run 'make protos'"; exit 1; }; \
	done; rm -r $$out

protos: .venv-protoc/installed
	$(PROTOC) --python_out=protos --pyi_out=protos $(PROTOS)

docs: .venv/installed
	$(BIN)/python scripts/settings_reference.py >docs/settings.md

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet grpcio-tools==1.66.2
	touch $@
