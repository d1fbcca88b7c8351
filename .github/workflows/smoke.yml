name: smoke

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python scripts/train.py +experiment=smoke runtime=local run.name=smoke
      - run: python scripts/train.py resume runs/smoke train.steps=600
      - run: python scripts/train.py verify runs/smoke
      - run: python scripts/train.py eval runs/smoke --episodes 1 --video
      - run: python scripts/train.py report runs/smoke
