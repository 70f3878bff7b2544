#!/usr/bin/env bash
# Installs what tests/gpu compiles with, none of which needs a GPU: a CUDA build of torch with nvcc
# in .venv-cuda (6 GB), and ROCm's compiler and runtime in build/tools/rocm (2 GB).
set -euo pipefail
cd "$(dirname "$0")/.."
cuda=.venv-cuda
rocm=build/tools/rocm

install_cuda() {
  "${PYTHON:-python3}" -m venv $cuda
  # torch pins the toolkit's version, and with it the register counts that the tests see.
  $cuda/bin/python -m pip install --quiet --no-compile torch==2.14.1 \
    "cuda-toolkit[nvcc,nvvm,crt,cccl]" "setuptools>=70.1" ninja numpy pybind11
  touch $cuda/.installed
}

install_rocm() {
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "ROCm's compiler comes from conda-forge, which needs micromamba, mamba or conda on PATH." >&2
    echo "Install one with your package manager (such as 'brew install micromamba'), or follow" >&2
    echo "'Micromamba Installation' in the Mamba manual." >&2
    exit 1
  fi
  rm -rf $rocm
  "$conda" create --quiet --yes --prefix "$PWD/$rocm" --override-channels --channel conda-forge \
    hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3 clangxx=19 lld=19 clang-tools=19 >/dev/null
  touch $rocm/.installed
}

# Side by side, since each mostly unpacks on one core.
[ -e $cuda/.installed ] || install_cuda &
cuda_job=$!
# ROCm exists for x86-64 alone.
[ -e $rocm/.installed ] || [ "$(uname -m)" != x86_64 ] || install_rocm &
rocm_job=$!
status=0
wait $cuda_job || status=1
wait $rocm_job || status=1
exit $status
