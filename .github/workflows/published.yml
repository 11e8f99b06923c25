# Published weights against transformers. Each job's summary has its row of the README's table.
name: Published models

on:
  workflow_dispatch:
  schedule:
    - cron: "0 3 1 * *"

permissions:
  contents: read

jobs:
  published:
    strategy:
      fail-fast: false
      matrix: # those that fit in a hosted runner's memory and swap
        model: [Qwen3.5, Qwen3-VL, Qwen2.5-VL, Qwen2.5-Omni, Qwen2-VL, InternVL, SmolVLM, Granite-Docling, LightOnOCR]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for f32 weights
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo fallocate -l 10G /more-swap && sudo chmod 600 /more-swap
          sudo mkswap /more-swap && sudo swapon /more-swap
      - run: pip install --no-cache-dir -e ".[published]"
      - name: Compare with transformers
        shell: bash
        env:
          MODEL: ${{ matrix.model }}
        run: |
          pytest -q -m published "tests/published/test_models.py::test_against_transformers[$MODEL]" | tee result.txt
          grep -q '| Passed |' result.txt # a model that was not run must not look green
      - if: ${{ !cancelled() }}
        run: grep '^|' result.txt >>"$GITHUB_STEP_SUMMARY"
