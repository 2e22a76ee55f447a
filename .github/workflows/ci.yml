name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the libraries that OpenCV needs
        run: sudo apt-get update && sudo apt-get install -y libgl1 libglib2.0-0
      - name: Lint, build and test
        run: .ci/run
        env:
          # The CUDA build of torch would fill most of the runner's disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
