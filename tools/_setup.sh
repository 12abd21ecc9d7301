# Sourced by the other scripts. Leaves the current sources installed in .venv, and the wheel they
# came from in build/wheel. Sets $root and $python.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python

source_digest() {
  (cd "$root" && find CMakeLists.txt pyproject.toml cmake cpp python -name __pycache__ -prune -o \
    -type f ! -name _core.pyi -print0 | sort -z | xargs -0 sha256sum | sha256sum)
}

install_if_changed() {
  local stamp=$root/.venv/kancil.digest digest wheel
  digest=$(source_digest)
  if [[ -f $stamp && $(<"$stamp") == "$digest" ]]; then return; fi

  echo "Building Kancil into $root/.venv; compiling takes a few minutes." >&2
  [[ -x $root/.venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$root/.venv"
  rm -rf "$stamp" "$root/build/wheel"
  "$python" -m pip wheel --quiet --no-deps --wheel-dir "$root/build/wheel" "$root"
  wheel=$(echo "$root"/build/wheel/kancil-*.whl)
  # pip keeps an installed copy of the same version unless it is forced.
  "$python" -m pip install --quiet --force-reinstall --no-deps "$wheel"
  "$python" -m pip install --quiet "$wheel[test]"
  echo "$digest" >"$stamp"
}

install_if_changed
