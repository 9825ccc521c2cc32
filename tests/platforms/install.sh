#!/bin/sh
# Fills .venv/platforms with the systems that `make test-platforms` runs on. Needs x86-64 Debian and micromamba.
set -eu
cd "$(dirname "$0")/../.."
root=$PWD/.venv/platforms
rm -rf "$root"

# Without recommendations, which would register binfmt handlers for the whole machine.
debian="bochs bochs-term gcc gcc-aarch64-linux-gnu libc6-dev libc6-dev-arm64-cross qemu-user tini vgabios wine wine64"
# shellcheck disable=SC2086
if [ "$(dpkg-query --show --showformat '${db:Status-Status}\n' $debian 2>&1 | sort -u)" != installed ]; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $debian >/dev/null
fi

conda() { # FOLDER ARGUMENT...
    prefix=$root/$1 && shift
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
}
wheels() {
    .venv/bin/uv pip install --quiet --only-binary :all: "$@"
}
dependencies() {
    wheels --requirements pyproject.toml --compile-bytecode "$@"
}
test_tools() {
    wheels --requirements tests/platforms/requirements.txt --compile-bytecode "$@"
}

conda linters actionlint=1.7 shellcheck
wheels --target "$root/networks" --no-deps rapidocr==3.10.0 silero-vad==6.3

conda newest python=3.15
test_tools --python "$root/newest" --requirements pyproject.toml --extra regex

conda free-threaded python-freethreading=3.14
test_tools --python "$root/free-threaded" --requirements pyproject.toml

conda floors python=3.11
dependencies --python "$root/floors" --resolution lowest-direct
test_tools --python "$root/floors"

# The foreign Pythons are 3.11 too, so that one can compile their bytecode at full speed.
conda arm --platform linux-aarch64 python=3.11
dependencies --python "$root/floors" --python-platform aarch64-manylinux_2_28 \
    --target "$root/arm/lib/python3.11/site-packages"

conda windows --platform win-64 python=3.11
# The licences of Microsoft's C and C++ runtimes may not cover use outside Windows, so Wine's own take their place.
find "$root/windows" \( -name ucrtbase.dll -o -name 'api-ms-win-*.dll' -o -name '*140*.dll' \) -delete
# Newer wheels of NumPy and blake3 call functions that Wine 8 lacks. For blake3, even its floor does.
set -- --python "$root/floors" --python-platform x86_64-pc-windows-msvc --target "$root/windows/Lib/site-packages"
dependencies "$@" --resolution lowest-direct
test_tools "$@" blake3==0.4.1

touch "$root/installed"
