# Sourced by the launchers and scripts/test. `prepare [EXTRA]` sets $python and $mpiexec,
# which a script that sets $uses_srun does not need.
#
# FUSER_DIST_PYTHON names an interpreter that has all it needs. Without it, .venv is made and kept
# up to date with pyproject.toml. A .venv that is a link belongs to another checkout: it is used as is.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

gpu_count() {
    { nvidia-smi --list-gpus 2>/dev/null || true; } | { grep -c '^GPU' || true; }
}

install_venv() {
    local venv=$root/.venv extras=("$@") wanted stamp driver oldest
    if [ "$(gpu_count)" -gt 0 ]; then
        driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n '1s/\..*//p')
        # CUDA 13 compiles for nothing older than sm_75.
        oldest=$({ nvidia-smi --query-gpu=compute_cap --format=csv,noheader || true; } |
            tr -d . | sort -n | sed -n 1p)
        if [ "$driver" -ge 580 ] && ! [[ $oldest =~ ^[0-9]+$ && $oldest -lt 75 ]]; then
            extras+=(cu13)
        else
            extras=("${extras[@]/#test/test-cu12}" cu12)
        fi
    fi
    # Under srun, the cluster's own MPI library serves, whether or not it has an mpiexec.
    [ -n "${uses_srun-}" ] || command -v mpiexec >/dev/null || extras+=(mpich)
    wanted=$(IFS=,; echo "${extras[*]-}")
    stamp=$venv/installed-$wanted
    [ "$stamp" -nt "$root/pyproject.toml" ] && return
    echo "Installing fuser-dist${wanted:+[$wanted]} in $venv" >&2
    [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --editable "$root${wanted:+[$wanted]}"
    touch "$stamp"
}

prepare() {
    if [ -n "${FUSER_DIST_PYTHON-}" ]; then
        python=$(command -v "$FUSER_DIST_PYTHON") ||
            { echo "FUSER_DIST_PYTHON is '$FUSER_DIST_PYTHON', which is no program" >&2; exit 2; }
    else
        [ -L "$root/.venv" ] || install_venv "$@"
        python=$root/.venv/bin/python
    fi
    # mpi4py prefers the MPI library beside the interpreter, so its launcher must come first too.
    mpiexec=$(PATH=$(dirname "$python"):$PATH command -v mpiexec) || [ -n "${uses_srun-}" ] ||
        { echo "No mpiexec: install MPI, or the extra 'mpich'" >&2; exit 2; }
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    # Open MPI 4 and 5 refuse to run as root, or with more ranks than cores, unless told.
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
}
