#!/usr/bin/env bash
# Installs GCC 16 and CMake 4.4, which Debian 12 lacks, from conda-forge. Safe to run again.
set -euo pipefail

usage() {
  cat <<'END'
Usage: deploy/toolchain.sh PREFIX
Installs GCC 16 and CMake 4.4 under PREFIX, and nowhere else. Put PREFIX/bin first on PATH.
Needs micromamba on PATH.
END
}

case $#:${1:-} in
  1:-h | 1:--help) usage && exit ;;
  1:[!-]*) prefix=$(realpath --canonicalize-missing "$1") ;;
  *) usage >&2 && exit 2 ;;
esac
if [[ $prefix == *[^[:alnum:]/._+@-]* ]]; then # GCC's specs files have no quoting.
  echo "toolchain.sh: PREFIX may have only letters, digits and /._+@-, but is $prefix" >&2
  exit 2
fi
if ! command -v micromamba >/dev/null; then
  echo "toolchain.sh: micromamba is not on PATH; see https://mamba.readthedocs.io" >&2
  exit 1
fi
case $(uname -m) in
  x86_64) platform=linux-64 ;;
  aarch64) platform=linux-aarch64 ;;
  *) echo "toolchain.sh: unsupported architecture $(uname -m)" >&2 && exit 1 ;;
esac

package_cache=$(mktemp -d)
trap 'rm -rf "$package_cache"' EXIT

# create_environment NAME [OPTION]... PACKAGE...
create_environment() {
  micromamba create --yes --no-rc --root-prefix "$package_cache" --prefix "$prefix/$1" \
    --override-channels --channel conda-forge "${@:2}"
}

# --no-deps leaves out conda-forge's sysroot: Allot compiles against Debian's glibc and libraries.
create_environment gcc --no-deps {gcc_impl,gxx_impl,libgcc-devel,libstdcxx-devel}_"$platform"=16 \
  {libgcc,libgomp,libsanitizer,libstdcxx}=16 {binutils,ld}_impl_"$platform"
# CMake has its own environment, so that the compiler does not find the libraries that it needs.
create_environment cmake cmake=4.4

# conda-forge's GCC gives every program an RPATH to its runtime, which CMake would leave in the
# installed ones. Those link libstdc++ statically, so the wrappers add the RPATH only to the others.
target=$(uname -m)-conda-linux-gnu
sed -i 's/%{!static:-rpath [^}]*}//' "$prefix/gcc/lib/gcc/$target"/*/specs
printf '*link:\n+ %%{!static:-rpath %s}\n' "$prefix/gcc/lib" >"$prefix/gcc/rpath.specs"

mkdir -p "$prefix/bin"
for program in cc c++ gcc g++; do
  cat >"$prefix/bin/$program" <<END
#!/bin/sh
case " \$* " in
  *" -static-libstdc++ "*) ;;
  *) set -- -specs=$prefix/gcc/rpath.specs "\$@" ;;
esac
exec $prefix/gcc/bin/$target-$program --sysroot=/ "\$@"
END
  chmod 755 "$prefix/bin/$program"
done
for program in ar ranlib; do ln -sf "../gcc/bin/$target-$program" "$prefix/bin/$program"; done
ln -sf ../cmake/bin/{cmake,cpack,ctest} "$prefix/bin"

"$prefix/bin/c++" --version | sed -n 1p
"$prefix/bin/cmake" --version | sed -n 1p
echo "To use them: export PATH=$prefix/bin:\$PATH"
