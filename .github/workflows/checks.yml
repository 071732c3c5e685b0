name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: python:3.11-bookworm
      # The tests start a Docker engine of their own, whose data cannot lie on an overlay.
      options: --privileged --init --volume /tmp
    steps:
      - uses: actions/checkout@v4
        with: { fetch-depth: 0 } # the tests resume jobs that the first release began
      - uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none, micromamba-binary-path: /usr/local/bin/micromamba }
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run
