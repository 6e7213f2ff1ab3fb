name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    # Debian, as root, so that .ci/run can install the programs that some tests drive.
    container: python:3.11-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  # The tests that need no fork, no POSIX signal, no /proc and no Debian package.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false # The stored fixtures must keep their bytes.
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt --editable '.[dev]'
      - run: >-
          pytest -m "not slow and not compose"
          tests/app/test_platforms.py
          tests/common/test_files.py
          tests/common/update
          tests/server/learning/test_averaging.py
          tests/client/connection/test_protocol.py
          tests/server/storage/test_fixtures.py
          tests/server/transport/test_spool.py
          tests/server/web/test_authorisation.py
      - run: mypy
      - run: localsgd demo
