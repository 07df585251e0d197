# What the scripts that build the CPU kernels share. It leaves them in a copy of the checkout.
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$checkout/${VENV:-.venv}/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
(cd "$checkout" && git ls-files -z | xargs -0 cp --parents -t "$scratch/source")
cd "$scratch/source"

# need COMMAND DEBIAN_PACKAGE
need() {
  command -v "$1" > /dev/null || { apt-get update -qq && apt-get install -y -qq "$2" > /dev/null; }
}

# build COMPILER [FLAGS]. A build that fails only warns, so the library is looked for.
build() {
  rm -rf build jspec/cpu/libkernels.so
  CXX=$1 LDCXXSHARED="$1 -shared" CXXFLAGS="-Werror ${2:-}" "$python" setup.py -q build_ext --inplace
  test -f jspec/cpu/libkernels.so
}

KERNEL_TESTS=(-m pytest -q -m 'not compile'
  tests/cpu/test_{products,attention,experts,live_rows,sampling,refusals}.py
  tests/models/attention/test_packed_attention.py)
