# shellcheck shell=bash disable=SC2154 # The folders are set by common.sh and scripts/install-check.
# For scripts/install-check: a user who has the system's packages, Rust and PyTorch, and nothing else of the caller's.

become=()
((EUID != 0)) || become=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)

# user [VARIABLE=VALUE...] COMMAND...: runs it as that user, in the current folder.
user() {
    local name network=()
    for name in SSL_CERT_{FILE,DIR} {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY; do
        [[ -z ${!name:-} ]] || network+=("$name=${!name}")
    done
    "${become[@]}" env -i "${network[@]}" HOME="$home" PATH="$home/.cargo/bin:$work/rust/bin:/usr/bin:/bin" \
        PYTHONPATH="$work/site" CARGO_TARGET_DIR="$home/target" OMP_NUM_THREADS=1 \
        OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_btl=self,vader "$@" </dev/null
}

# Never call this on what `link_or_copy` made, because a hard link shares its owner and mode with the original.
give_to_user() { ((EUID != 0)) || chown -R nobody: "$1"; }

# link_or_copy FROM TO: the new user needs its own path to files, as it may be unable to enter the caller's home.
link_or_copy() { cp -al -- "$1" "$2" 2>/dev/null || { rm -rf -- "$2" && cp -a -- "$1" "$2"; }; }

# once NAME: has make_NAME make the folder $work/NAME, unless an earlier run did.
once() {
    [[ ! -e $work/$1.made ]] || return 0
    rm -rf -- "${work:?}/$1"
    "make_$1" "$work/$1"
    touch "$work/$1.made"
}

make_home() { mkdir "$1" && give_to_user "$1"; }

make_rust() { link_or_copy "$(cd "$root" && rustc --print sysroot)" "$1"; }

make_site() {
    local torch
    torch=$(recorded LIBTORCH)
    [[ -d $torch ]] || die "run scripts/setup --tests first"
    mkdir "$1"
    link_or_copy "$torch" "$1/torch"
    [[ ! -d $torch/../nvidia ]] || link_or_copy "$torch/../nvidia" "$1/nvidia"
}

# The same libraries under the headers of a later release.
make_upgraded() {
    local header=torch/include/torch/headeronly/version.h
    link_or_copy "$work/site" "$1"
    rm "$1/$header"
    sed -E 's/(TORCH_VERSION_MINOR) [0-9]+/\1 99/; s/"2\.[0-9]+\./"2.99./' "$work/site/$header" >"$1/$header"
}

# The system's programs, except those that lead to MPI, HDF5 or root.
make_bare() {
    mkdir "$1"
    ln -s /usr/bin/* "$1"
    rm -f "$1"/{mpi*,h5*,*pkg-config,*pkgconf,sudo}
}

make_inputs() {
    mkdir "$1"
    PYTHONPATH=$root/tests "$venv/bin/python" -c '
import pathlib, sys, launch, tiny
folder = pathlib.Path(sys.argv[1])
tiny.save_inputs(folder)
launch.Job(folder)' "$1"
    chmod -R a+rX "$1"
}

# MPICH is only unpacked, since installing it could change which MPI the system's mpicc and mpirun are.
make_mpich() {
    local package packages=(mpich libmpich-dev libmpich12) lacking
    mapfile -t lacking < <(apt-get install --simulate --no-install-recommends "${packages[@]}" |
        awk '$1 == "Inst" && $2 !~ /mpich/ { print $2 }')
    mkdir -p "$1/bin"
    (cd "$1" && apt-get download "${packages[@]}" "${lacking[@]}")
    for package in "$1"/*.deb; do dpkg-deb --extract "$package" "$1"; done
    sed -E "s#^((exec_)?prefix|includedir|libdir)=(\"?)/usr#\1=\3$1/usr#" "$1/usr/bin/mpicc.mpich" >"$1/bin/mpicc"
    chmod 755 "$1/bin/mpicc"
}
