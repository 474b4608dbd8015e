# Builds the wheels for a tag, and attaches them to a draft of its release. This workflow has not been run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3"
      - name: Build edgespec
        run: python -m cibuildwheel --output-dir wheelhouse
      - name: Build llama-cpp-python
        run: |
          python -m scripts.release.build_wheels --prepare build/llama-cpp-python
          python -m cibuildwheel --config-file packaging/llama-cpp-python.toml --output-dir wheelhouse build/llama-cpp-python
      - name: Install them
        run: |
          python -m pip install --only-binary :all: wheelhouse/*.whl
          edgespec doctor
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl

  publish:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: wheelhouse
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" wheelhouse/*.whl --draft --generate-notes --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
