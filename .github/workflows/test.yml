name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.12", "3.14"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the compatibility tests run the source of release 0.1.0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install LaTeX to compile the tables, and Valgrind to run int8 without VNNI
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends texlive-latex-recommended poppler-utils valgrind
      - run: .ci/run
        env:
          PYTHON: python${{ matrix.python }}
