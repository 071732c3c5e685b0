name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04 # comes with Docker, Compose, Chromium and gcc
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with: { fetch-depth: 0 } # the tests resume jobs that the first release began
      - uses: actions/setup-java@v4
        with: { distribution: temurin, java-version: "17" }
      - id: oldest
        uses: actions/setup-python@v5
        with: { python-version: "3.8", update-environment: false }
      - id: newest
        uses: actions/setup-python@v5
        with: { python-version: "3.x", check-latest: true, update-environment: false }
      - uses: actions/setup-python@v5
        with: { python-version: "3.11", cache: pip }
      - name: Install
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends openssh-server tcsh fish zstd tmux \
            libnss-wrapper
          make .venv/installed-dev,spark
      - run: make lint
      - run: make test
        env:
          SSHMR_TEST_PYTHONS: ${{ steps.oldest.outputs.python-path }}:${{ steps.newest.outputs.python-path }}
