name: ci
on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

jobs:
  lint:
    runs-on: ubuntu-latest
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint

  nccl:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # The weekly run takes whichever torch is the newest.
        torch: ["${{ github.event_name == 'schedule' && 'torch' || '-r requirements-nccl.txt' }}", "torch==2.14.1"]
    env:
      NCCL_TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update -qq && sudo apt-get install -qq nftables
      - run: make .venv-nccl/sim/libcuda.so.1
      - run: sudo env "PATH=$PATH" "NCCL_TORCH=$NCCL_TORCH" CI=true make test-nccl-on-one-torch

  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", torch: "torch==2.4.1"}
          - {python: "3.11", torch: "torch==2.13.0"}
          - {python: "3.15", torch: "torch"}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # for the tests of earlier releases
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -qq && sudo apt-get install -qq nftables etcd-server prometheus chromium fonts-dejavu-core
      - run: make .venv/.ready TORCH='${{ matrix.torch }}'
      # The pod lab needs root.
      - run: sudo env "PATH=$PATH" CI=true make test-all test-gpu-on-gloo
