# shellcheck shell=bash disable=SC2154 # The folders are set by common.sh.
# Finds the compilers and C libraries for scripts/setup. Each find_* succeeds if it found one that fits, and adds to
# `build_env` and `rpath` only what the crates' build scripts and the loader would not find by themselves.

declare -A build_env=()
rpath=()

in_system_bin() { [[ $1 =~ ^(/usr)?/bin/[^/]+$ ]]; }

add_rpath() {
    local folder
    folder=$(realpath -ms -- "$1")
    [[ $folder =~ ^(/usr)?/lib(64|/[^/]+-linux-gnu)?$ || " ${rpath[*]} " == *" $folder "* ]] || rpath+=("$folder")
}

# Adds the folder of each -L among the flags on standard input.
add_rpath_from_flags() {
    local flag
    while IFS= read -r flag; do
        [[ $flag != -L* ]] || add_rpath "${flag#-L}"
    done < <(xargs printf '%s\n')
}

# choose_program VARIABLE NAME: prints the variable's program, else a module's, else the last run's, else the system's.
choose_program() {
    local on_path last
    on_path=$(command -v "$2") || true
    last=$(recorded "$1")
    if [[ -n ${!1:-} ]]; then
        on_path=$(command -v "${!1}") || die "$1 is '${!1}', which is not a program"
    elif [[ -x $last ]] && { [[ -z $on_path ]] || in_system_bin "$on_path"; }; then
        on_path=$last
    fi
    [[ -z $on_path ]] || realpath -s -- "$on_path"
}

find_compiler() {
    local cxx cc runtime
    cxx=$(choose_program CXX g++) && cc=$(choose_program CC gcc) || exit
    [[ -n $cxx && -n $cc ]] || return
    # PyTorch's headers refuse anything older.
    "$cxx" -std=c++17 -E -x c++ - >/dev/null 2>&1 <<<$'#if !defined(__clang__) && __GNUC__ < 9\n#error\n#endif' || return
    in_system_bin "$cc" || build_env[CC]=$cc
    if ! in_system_bin "$cxx"; then
        build_env[CXX]=$cxx
        runtime=$("$cxx" -print-file-name=libstdc++.so.6)
        [[ $runtime != /* ]] || add_rpath "$(dirname "$(realpath -- "$runtime")")"
    fi
}

# Takes the MPI that a pkg-config file describes.
use_mpi_pkg_config() {
    local flags
    flags=$(pkg-config --libs-only-L "$1" 2>/dev/null) || return
    add_rpath_from_flags <<<"$flags"
    # The file, or another that it requires, may be found only on this path.
    [[ -z ${PKG_CONFIG_PATH:-} ]] || build_env[PKG_CONFIG_PATH]=$PKG_CONFIG_PATH
}

# Takes Cray's MPICH under a prefix.
use_cray_mpi() {
    [[ -n $1 ]] && use_mpi_pkg_config "$1/lib/pkgconfig/mpich.pc" || return
    build_env[CRAY_MPICH_DIR]=$1
}

finds_mpi_header() { "$@" -E -x c - >/dev/null 2>&1 <<<'#include <mpi.h>'; }

use_mpicc() {
    local mpicc=$1 flags cc=${build_env[CC]:-gcc}
    [[ -n $mpicc ]] && flags=$("$mpicc" -show 2>/dev/null) || return
    # Debian has the wrapper in one package and the headers in another.
    if ! finds_mpi_header "$mpicc"; then
        # A wrapper calls the compiler that its MPI was built with, which conda, for one, does not install.
        finds_mpi_header env "OMPI_CC=$cc" "MPICH_CC=$cc" "$mpicc" || return
        build_env[OMPI_CC]=$cc build_env[MPICH_CC]=$cc
    fi
    if ! in_system_bin "$mpicc"; then
        build_env[MPICC]=$mpicc
        add_rpath_from_flags <<<"$flags"
    fi
    # rsmpi would prefer Cray's MPI to this one.
    [[ -z ${CRAY_MPICH_DIR:-} ]] && ! grep -qs '^CRAY_MPICH_DIR ' "$cargo_config" || build_env[CRAY_MPICH_DIR]=
}

# rsmpi tries MPI_PKG_CONFIG, then CRAY_MPICH_DIR, and only then MPICC. What is recorded leads it to the one chosen here.
find_mpi() {
    local mpicc on_path last_file
    if [[ -n ${MPI_PKG_CONFIG:-} ]]; then
        use_mpi_pkg_config "$MPI_PKG_CONFIG" || die "MPI_PKG_CONFIG is $MPI_PKG_CONFIG, which pkg-config cannot read"
        build_env[MPI_PKG_CONFIG]=$MPI_PKG_CONFIG
        [[ ! -f $MPI_PKG_CONFIG ]] || build_env[MPI_PKG_CONFIG]=$(realpath -s -- "$MPI_PKG_CONFIG")
        return
    fi
    if [[ -z ${MPICC:-} && -n ${CRAY_MPICH_DIR:-} ]]; then
        use_cray_mpi "$CRAY_MPICH_DIR" && return
        say "not using CRAY_MPICH_DIR: pkg-config cannot read $CRAY_MPICH_DIR/lib/pkgconfig/mpich.pc"
    fi
    on_path=$(command -v mpicc) || true
    if [[ -z ${MPICC:-} ]] && { [[ -z $on_path ]] || in_system_bin "$on_path"; }; then
        last_file=$(recorded MPI_PKG_CONFIG)
        if [[ -n $last_file ]] && PKG_CONFIG_PATH=$(recorded PKG_CONFIG_PATH) use_mpi_pkg_config "$last_file"; then
            build_env[MPI_PKG_CONFIG]=$last_file
            return
        fi
        PKG_CONFIG_PATH=$(recorded PKG_CONFIG_PATH) use_cray_mpi "$(recorded CRAY_MPICH_DIR)" && return
    fi
    # Fedora and related systems keep MPI off PATH.
    mpicc=$(PATH=$PATH:/usr/lib64/openmpi/bin:/usr/lib64/mpich/bin choose_program MPICC mpicc) || exit
    use_mpicc "$mpicc"
}

hdf5_release_in() { sed -nE 's/^#define H5_VERSION "(.*)".*/\1/p' "$1"/H5pubconf*.h; }

# check_hdf5 RELEASE PLACE: meshtune turns file locking off, since many cluster file systems have no locks.
check_hdf5() {
    case ${1%%[-_]*} in
    1.[0-9].* | 1.10.[0-6] | 1.11.* | 1.12.0)
        die "HDF5 $1 ($2) cannot turn file locking off. meshtune needs 1.10.7 or later, and not 1.12.0:" \
            "module load a newer hdf5, or set HDF5_DIR to one."
        ;;
    esac
}

# Takes the HDF5 under a prefix, if it has headers and a shared library.
use_hdf5_prefix() {
    local prefix lib view
    [[ -n $1 ]] || return
    prefix=$(realpath -ms -- "$1")
    compgen -G "$prefix/include/H5pubconf*.h" >/dev/null || return
    for lib in "$prefix"/lib{,64} ''; do
        [[ ! -e $lib/libhdf5.so ]] || break
    done
    [[ -n $lib ]] || return
    check_hdf5 "$(hdf5_release_in "$prefix/include")" "in $prefix"
    build_env[HDF5_DIR]=$prefix
    if [[ $lib == */lib64 ]]; then
        # hdf5-metno-sys looks in lib/ only.
        view=$meshtune_home/hdf5$prefix
        mkdir -p "$view"
        ln -sfn "$prefix/include" "$view/include"
        ln -sfn "$lib" "$view/lib"
        build_env[HDF5_DIR]=$view
        lib=$view/lib
    fi
    add_rpath "$lib"
}

# Takes the HDF5 that pkg-config describes on a search path, if it is not the system's.
use_hdf5_pkg_config() {
    local folder
    folder=$(PKG_CONFIG_PATH=$1 pkg-config --variable=pcfiledir hdf5 2>/dev/null) || return
    [[ :$1: == *":$folder:"* || :$1: == *":$folder/:"* ]] || return
    check_hdf5 "$(PKG_CONFIG_PATH=$1 pkg-config --modversion hdf5)" "in $folder"
    build_env[PKG_CONFIG_PATH]=$1
    add_rpath_from_flags < <(PKG_CONFIG_PATH=$1 pkg-config --libs-only-L hdf5)
}

use_system_hdf5() {
    local release
    if ! release=$(pkg-config --modversion hdf5 2>/dev/null); then
        compgen -G '/usr/include/H5pubconf*.h' >/dev/null || return
        release=$(hdf5_release_in /usr/include)
    fi
    check_hdf5 "$release" "the system's"
}

find_hdf5() {
    local wrapper
    if [[ -n ${HDF5_DIR:-} ]]; then
        use_hdf5_prefix "$HDF5_DIR" ||
            die "HDF5_DIR is $HDF5_DIR, which lacks include/H5pubconf.h or a shared library lib/libhdf5.so"
        return
    fi
    for wrapper in h5cc h5pcc; do
        wrapper=$(command -v $wrapper) && ! in_system_bin "$wrapper" && use_hdf5_prefix "${wrapper%/*/*}" && return
    done
    use_hdf5_pkg_config "${PKG_CONFIG_PATH:-}" ||
        use_hdf5_prefix "$(recorded HDF5_DIR)" ||
        use_hdf5_pkg_config "$(recorded PKG_CONFIG_PATH)" ||
        use_system_hdf5
}

has_libclang() { [[ -n $1 ]] && { compgen -G "$1/libclang.so*" || compgen -G "$1/libclang-[0-9]*.so*"; } >/dev/null; }

find_libclang() {
    local folder folders
    if [[ -n ${LIBCLANG_PATH:-} ]]; then
        folder=$(realpath -ms -- "$LIBCLANG_PATH")
        [[ ! -f $folder ]] || folder=${folder%/*}
        has_libclang "$folder" || die "LIBCLANG_PATH is $LIBCLANG_PATH, which has no libclang.so"
    else
        IFS=: read -ra folders <<<"$(llvm-config --libdir 2>/dev/null):${LD_LIBRARY_PATH:-}:$(recorded LIBCLANG_PATH)"
        for folder in "${folders[@]}" /usr/lib/llvm-*/lib /usr/lib64 /usr/lib /usr/lib/*-linux-gnu ''; do
            ! has_libclang "$folder" || break
        done
        [[ -n $folder ]] || return
    fi
    [[ -z ${LIBCLANG_PATH:-} && $folder == /usr/lib* ]] || build_env[LIBCLANG_PATH]=$folder
    # mpi.h needs a compiler's stddef.h, and libclang is often installed without its own.
    if ! { compgen -G "$folder/clang/*/include/stddef.h" || compgen -G "$folder/../lib/clang/*/include/stddef.h"; } >/dev/null; then
        build_env[BINDGEN_EXTRA_CLANG_ARGS]="-idirafter \"$("${build_env[CC]:-gcc}" -print-file-name=include 2>/dev/null)\""
    fi
    return 0
}
