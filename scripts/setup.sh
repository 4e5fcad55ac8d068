#!/usr/bin/env bash
# Installs whatever a build on Debian 12 lacks, after saying what. With "lint", the linters too.
set -euo pipefail
cd "$(dirname "$0")/.."

read -ra packages <scripts/packages-build.txt
packages+=(cmake ninja-build ccache llvm-22-tools libgtest-dev libgmock-dev libclang-rt-22-dev
  pkgconf python3 python3-venv ca-certificates xz-utils git)
requirements=(test)
if [ "${1:-}" = lint ]; then
  packages+=(clang-format-22 clang-tidy-22)
  requirements+=(lint)
fi

if command -v dpkg-query >/dev/null; then
  missing=()
  for package in "${packages[@]}"; do
    [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
      missing+=("$package")
  done
  if [ ${#missing[@]} -gt 0 ]; then
    echo "setup: installing with apt-get: ${missing[*]}"
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
      --no-install-recommends "${missing[@]}"
  fi
else
  echo "setup: not a Debian system; it needs its equivalents of: ${packages[*]}"
fi

for name in "${requirements[@]}"; do
  wanted=scripts/requirements-$name.txt
  installed=build/venv/requirements-$name.txt
  cmp -s "$wanted" "$installed" && continue
  echo "setup: installing into build/venv with pip: $(grep -v '^#' "$wanted" | xargs)"
  [ -x build/venv/bin/pip ] || python3 -m venv build/venv
  build/venv/bin/pip install --quiet --disable-pip-version-check -r "$wanted"
  cp "$wanted" "$installed"
done
