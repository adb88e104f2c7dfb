name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.14", "3.15"]
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/setup-node@v6
        with:
          node-version-file: package.json
      - run: .ci/run

  image:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: docker build --tag gearsync .
      - run: docker run --rm gearsync gearsync demo
      - run: docker compose --file docker/docker-compose.yml up --build --wait
      - run: docker compose --file docker/docker-compose.yml down --volumes
      - name: Check that the real profile's volume survives down --volumes
        env:
          GEARSYNC_PROFILE: real
        run: |
          cp docker/sandbox.env docker/real.env
          cp docker/sandbox.toml docker/real.toml
          docker volume create gearsync_state
          docker compose --file docker/docker-compose.yml up --wait redis
          docker compose --file docker/docker-compose.yml down --volumes
          docker volume inspect gearsync_state
