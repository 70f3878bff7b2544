#!/usr/bin/env bash
# Checks and times everything on this machine's GPU, offline.
#
#   scripts/gpu_check.sh [verify] [sanitize] [test] [bench] [step] [decode] [train] [large]
#
# All run by default. With 16 cores, each of these calls ends within 10 minutes: `verify sanitize
# test`, `bench step`, `decode`, `train` and `large`.
# It needs torch, Triton, transformers, pybind11, ninja, pytest and the GPU's toolkit, and installs
# nothing. Logs go to $LOGS (build/gpu-check). A failed stage does not stop the others.
#
# `verify` also checks flash-attn and flash-linear-attention, where they are installed.
#
# `bench` times the kernels, `step` a GRPO step, and `decode` a decoding step with its profile. Each
# prints its targets and limits. `decode` also needs peft, for its rows with LoRA.
#
# `train` takes every method through the runs of tests/gpu/cases.py. `large` takes GRPO steps with
# LoRA on a random model of 7B weights: on the whole GPU, and then within 24 GB, in bf16 and in 4
# bits. It needs a GPU of at least that size, and leaves 3 GB of files in build/. These two also need
# the packages in $train_needs and $large_needs below, with their dependencies. This installs them:
#   pip install -e '.[quantize,multi-agent,offline,onnx]' pytest pytest-xdist
set -uo pipefail
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
python=${PYTHON:-python3}
logs=${LOGS:-build/gpu-check}
stages="verify sanitize test bench step decode train large"
wanted=" ${*:-$stages} "
decode_needs="peft"
large_needs="peft bitsandbytes"
train_needs="$large_needs gymnasium tyro pettingzoo minari h5py onnx onnxruntime onnxscript pytest-xdist"
jobs=$(($(nproc) > 4 ? $(nproc) - 4 : 1))

for name in $wanted; do
  [[ " $stages " == *" $name "* ]] || { echo "no such stage: $name" >&2; exit 2; }
done
mkdir -p "$logs"
failed=0

for name in decode train large; do
  [[ $wanted == *" $name "* ]] || continue
  needs=${name}_needs
  missing=$("$python" -c '
import importlib.util, sys
print(*(x for x in sys.argv[1:] if not importlib.util.find_spec(x.removeprefix("pytest-"))))
' ${!needs}) || exit
  if [[ $missing ]]; then
    echo "The $name stage cannot run. Install these packages: $missing" >&2
    failed=1 wanted=${wanted// $name / }
  fi
done
[[ ${wanted// /} ]] || exit 1

# stage NAME SECONDS COMMAND...: shows the end of the log, and returns the command's status.
stage() {
  local name=$1 limit=$2 began=$SECONDS status
  shift 2
  [[ $name == build || $wanted == *" $name "* ]] || return 0
  timeout --kill-after=5 "$limit" "$@" >"$logs/$name.log" 2>&1
  status=$?
  printf '\n=== %s: exit %d after %d s\n%s\n' "$name" $status $((SECONDS - began)) \
    "$(tail -n "${LINES_SHOWN:-60}" "$logs/$name.log" | cut -c1-200)"
  return $status
}

LINES_SHOWN=5 stage build $(($(nproc) < 8 ? 600 : 60)) "$python" -W ignore setup.py --quiet build_ext --inplace || exit
gpu=$("$python" -c '
import sys, torch
from rl_engine import _C
if not (torch.cuda.is_available() and _C.gpu()):
    sys.exit("needs a GPU and a build with GPU kernels; see `rl-engine doctor`")
print(torch.cuda.get_device_name(), "| torch", torch.__version__, "|", _C.gpu())') || exit
echo "$gpu"

# Without the caching allocator each tensor is its own allocation, so an overrun shows.
sanitize='
for tool in memcheck racecheck; do
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 \
    --kernel-name kns=N2rl3gpu "$0" -c "
from rl_engine import verify
cases = [c for c in verify.cases() if \"quick\" in c.tags and c.dtype.itemsize < 8]
cases = [c for c in cases if verify.TABLES[c.op].native_on_gpu]
failed = [r for c in cases if not (r := verify.check(c, \"native\", \"cuda\")).passed]
print(f\"{len(cases)} cases\", *failed, sep=\"\\n\")
raise SystemExit(bool(failed))" || exit
done'
command -v compute-sanitizer >/dev/null || sanitize='echo "compute-sanitizer is not on PATH"; exit 1'
[[ $gpu == *"| rocm"* ]] && sanitize='echo "not run: compute-sanitizer is for CUDA alone"'

flash=$("$python" -c 'import flash_attn; print("flash_attn")' 2>/dev/null)
fla=$("$python" -c 'import fla.ops; print("fla")' 2>/dev/null | tail -n 1)
# The checks share the GPU. The timings then have it to themselves.
stage verify 250 "$python" -m rl_engine verify --backend native triton sdpa $flash $fla --jobs $jobs --time-limit 240 &
stage sanitize 250 bash -c "$sanitize" "$python" &
LINES_SHOWN=25 stage test 250 "$python" -m pytest -q --tb=short -k "not cpu" \
  tests/ops/test_{pitfalls,invariance,causal_conv,recurrent_steps}.py \
  tests/gpu/test_{*_on_hardware,sdpa_and_flash_attn}.py &
for pid in $(jobs -p); do wait "$pid" || failed=1; done
LINES_SHOWN=250 stage bench 380 "$python" -m benchmarks.gpu_kernels || failed=1
stage step 150 "$python" -m benchmarks.gpu_step || failed=1
LINES_SHOWN=150 stage decode 470 "$python" -m benchmarks.gpu_decoding || failed=1
OMP_NUM_THREADS=1 stage train 470 "$python" -m pytest -q --tb=short -n $((jobs < 8 ? jobs : 8)) \
  tests/gpu/test_{cuda_rules,updates,env_methods,llm_methods,families,experts}.py || failed=1
large='
"$0" -m benchmarks.large_model --device cuda --quantize none
status=$?
"$0" -m benchmarks.large_model --device cuda --memory 24GB && exit $status'
LINES_SHOWN=90 stage large 470 bash -c "$large" "$python" || failed=1

echo -e "\nFinished in $SECONDS s$( ((failed)) && echo ', with failures')."
exit $failed
