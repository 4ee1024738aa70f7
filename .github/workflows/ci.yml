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
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      # The last version is the default, and gets torch. The tests without torch take the newest.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11

      # For zarrita, the JavaScript reader of Zarr.
      - uses: actions/setup-node@v4
        with:
          node-version: 22

      # For MinIO.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      # For the tests of the C code on an emulated processor.
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends bochs bochs-term bochsbios vgabios

      # PyPI's torch for Linux brings several GB of CUDA libraries.
      - name: Install torch for the CPU
        run: make cpu-torch

      - run: .ci/run
