# The quick tests and the README's first command, on each system. The comparisons with peers are in .ci/run.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, macos-latest, windows-latest] # macos-latest is on Arm
        python: ["3.11", "3.15"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: The README's first command
        run: |
          pip install .
          qvl -hf HuggingFaceTB/SmolVLM-256M-Instruct --image docs/images/invoice.png \
            -p "What is the invoice number?" --temp 0 | tee "$RUNNER_TEMP/answer.txt"
          grep -q 4817 "$RUNNER_TEMP/answer.txt"
      - name: The quick and the slow tests
        if: ${{ !cancelled() }}
        run: |
          pip install -e ".[test]"
          pytest -q -m "not peers and not published"
