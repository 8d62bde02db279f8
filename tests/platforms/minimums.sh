#!/usr/bin/env bash
# Makes a device's and a workstation's environment in FOLDER, with each dependency at the minimum that pyproject.toml
# declares, and runs tests there. The GPU extras are left out. Any further arguments for pytest replace the usual tests.
set -euo pipefail
usage="usage: minimums.sh PYTHON FOLDER [TESTS...]"
python=${1:?$usage}
mkdir -p "${2:?$usage}"
folder=$(cd "$2" && pwd)
tests=("${@:3}")
[ ${#tests[@]} -gt 0 ] || tests=(tests/{runtime,cli,datasets,formats,graph,compress,perturb,train,export,audit})
for name in tools device workstation; do "$python" -m venv --clear "$folder/$name"; done
"$folder/tools/bin/pip" install --quiet --disable-pip-version-check uv tomli

# minimums GROUP...: exact pins, so that a minimum which cannot be installed is an error, and is not raised in silence.
# Where two groups name a package, the later one counts.
minimums() {
    "$folder/tools/bin/python" -c 'import sys, tomli
project = tomli.load(open("pyproject.toml", "rb"))["project"]
groups = project["optional-dependencies"] | {"base": project["dependencies"]}
pins = {each.partition(">=")[0]: each.replace(">=", "==", 1) for name in sys.argv[1:] for each in groups[name]}
print(*pins.values(), sep="\n")' "$@"
}

# add ENVIRONMENT ARGUMENT...: install the requirements on standard input, and any others.
add() {
    "$folder/tools/bin/uv" pip install --quiet --python "$folder/$1" --requirement - "${@:2}"
}

minimums base cpu openvino | add device --editable .
minimums base cpu openvino train | add workstation --editable . pytest hypothesis 'tritonclient[all]'
export OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1 EDGEPROOF_TEST_DEVICE_PYTHON=$folder/device/bin/python
pytest=$folder/workstation/bin/pytest published=tests/export/test_pytorch.py status=0
"$pytest" tests/platforms/test_minimums.py || status=$?
operators=tests/graph/test_operators.py
left_out=(
    --ignore=tests/export/test_tensorrt_build.py
    # These need a later ONNX Runtime to give the expected answer, or a later onnx to write the case.
    --deselect="$operators::test_an_operator_matches_onnx_runtime["{Swish,RMSNormalization,Attention,ms.FusedConv1}"]"
    --deselect="$operators::"{"test_an_operator_matches_onnx_runtime[DequantizeLinear0]",test_every_operator_has_a_case}
    # Before 1.24, which needs Python 3.11, onnx upgrades this operator wrongly.
    --deselect="tests/graph/test_normalise.py::test_it_gets_a_twin_and_a_bundle_that_keeps_the_nodes_names[Upsample]"
)
"$pytest" "${tests[@]}" "${left_out[@]}" --ignore $published || status=$?

# These come last, since transformers needs a later safetensors than train does.
{ minimums timm transformers && minimums train | grep '^torch'; } | add workstation
"$pytest" $published || status=$?
exit $status
