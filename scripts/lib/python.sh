# shellcheck shell=bash disable=SC2154 # The folders are set by common.sh.
# Finds or installs PyTorch, and the tests' Python packages, for scripts/setup.

torch_series=$(sed -nE 's/^torch==([0-9]+\.[0-9]+).*/\1/p' "$root/requirements.txt")

# Prints the release of the PyTorch in a folder, from the headers that the build will use.
torch_release() {
    cat "$1"/include/torch/{headeronly,csrc/api/include/torch}/version.h 2>/dev/null |
        sed -nE 's/^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ([0-9]+).*/\2/p' | paste -sd. || true
}

torch_fits() { [[ -e $1/lib/libtorch.so && $(torch_release "$1") == "$torch_series".* ]]; }

# Prints the folder of a Python's torch package without importing it, which takes seconds.
torch_of() {
    "$1" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])' 2>/dev/null || true
}

# Prints the PyTorch that needs no download, or nothing.
existing_torch() {
    local last folder
    if [[ -n ${LIBTORCH:-} ]]; then
        torch_fits "$LIBTORCH" || die "LIBTORCH is $LIBTORCH, whose PyTorch is" \
            "$(torch_release "$LIBTORCH" | grep . || echo missing). meshtune needs $torch_series: change or unset it."
        realpath -s -- "$LIBTORCH"
        return
    fi
    last=$(recorded LIBTORCH)
    # A recorded PyTorch inside an environment is ignored, because it may be in a MESHTUNE_HOME that is out of use.
    [[ $last != */venv/lib*/site-packages/torch ]] || last=
    for folder in "$last" "$(torch_of "$venv/bin/python")" "$(torch_of python3)"; do
        if torch_fits "$folder"; then
            echo "$folder"
            return
        fi
        [[ ! -d $folder ]] || say "not using PyTorch $(torch_release "$folder") in $folder: meshtune needs $torch_series"
    done
}

has_venv() { [[ -x $venv/bin/python && -x $venv/bin/pip ]]; }

# Sets `python` to one that can make the environment.
find_python() {
    for python in python3 python3.{12,13,11}; do
        "$python" -c 'import sys, ensurepip, venv; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    done
    return 1
}

# install_requirements FILE [TORCH]: a site's TORCH for the same Python is reused, which saves a 5 GB copy.
install_requirements() {
    local packages
    if ! has_venv; then
        say "making a Python environment in $venv"
        "$python" -m venv "$venv"
        packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        if [[ -n ${2:-} && $2 == "$(torch_of "$python")" ]]; then echo "${2%/*}" >"$packages/site-torch.pth"; fi
    fi
    PIP_FIND_LINKS='' "$venv/bin/pip" install --dry-run --no-index --requirement "$1" >/dev/null 2>&1 && return
    say "installing ${1##*/} into $venv"
    # Few of these modules are ever imported, and compiling them all takes a minute or two.
    "$venv/bin/pip" install --requirement "$1" --no-compile >&2 || die "pip could not install $1; see docs/install.md"
}

# warn_of_an_old_driver TORCH: only warns, since the compute nodes may have another driver than this one.
warn_of_an_old_driver() {
    local driver
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || return 0
    if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)) && grep -qsE "^cuda\b.* = '13\." "$1/version.py"; then
        say "the PyTorch in $1 is built for CUDA 13, which needs NVIDIA's driver 580, and this machine has" \
            "${driver%%.*}. For GPUs, use PyTorch's build for CUDA 12: see docs/install.md."
    fi
}
