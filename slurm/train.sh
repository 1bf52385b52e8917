#!/usr/bin/env bash
# sbatch slurm/train.sh [CONFIG] [overrides]     With no CONFIG, the quickstart's. See docs/slurm.md.
#
# ---- Edit for your site. Options given to sbatch win. Ask for one task per GPU. ----
#SBATCH --job-name=meshtune
#SBATCH --time=04:00:00
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
##SBATCH --gpus-per-node=2
##SBATCH --mem=64G
##SBATCH --partition=gpu
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# module load openmpi hdf5
# export SLURM_MPI_TYPE=pmix                  # one of `srun --mpi=list`; default: the site's, else pmix
# MESHTUNE_ROOT=/path/to/checkout             # default: the one that this script was submitted from
# MESHTUNE=/path/to/meshtune                  # default: that checkout's release build, else the installed one
# ---- End of the site's part. ----
set -euo pipefail

say() { echo "train.sh: $*" >&2; }

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    say "not in a Slurm job. Usage: sbatch slurm/train.sh [CONFIG] [overrides]"
    exit 2
fi
# An array's last task has the id of the whole array, so only this form names one task for certain.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# These hold a user's default filters, which could hide the job.
unset "${!SQUEUE_@}"
# Prints one of squeue's fields for this job.
job_field() { squeue --noheader --states=all --jobs="$job" --Format="$1:" | head -n 1; }

if [[ -z ${MESHTUNE_ROOT:-} ]]; then
    # sbatch runs a copy in its spool folder, but remembers the original.
    script=$(realpath -- "$0")
    [[ $script == */slurm/*.sh ]] || script=$(job_field Command) || true
    MESHTUNE_ROOT=${script%/slurm/*}
    [[ -d $MESHTUNE_ROOT ]] || MESHTUNE_ROOT=$PWD
fi
binary=${MESHTUNE:-$MESHTUNE_ROOT/target/release/meshtune}
if [[ -z ${MESHTUNE:-} && ! -e $binary ]]; then
    binary=$(PATH=$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin command -v meshtune || echo "$binary")
fi
if ! command -v "$binary" >/dev/null; then
    say "$binary is missing. Build it (scripts/setup, then cargo build --release), or set MESHTUNE to the binary."
    exit 2
fi
if [[ $# == 0 || (! -e $1 && ($1 == *=* || $1 == -*)) ]]; then
    set -- "$MESHTUNE_ROOT/configs/quickstart.toml" "data.train=$MESHTUNE_ROOT/examples/sbatch.jsonl" "$@"
fi

site_config=$(scontrol show config) || true
site_setting() { sed -nE "s/^$1 *= *//p" <<<"$site_config"; }

# Succeeds if the site's default MPI type would start each rank as a job of its own. Cray sites name a type that works.
needs_pmix() {
    case $(site_setting MpiDefault) in
    '' | none | '(null)') true ;;
    # libmpi.so.40 is Open MPI, which dropped PMI-2 in version 5.
    pmi2) [[ $(ldd "$(command -v "$binary")" 2>&1) == *libmpi.so.40* ]] ;;
    *) false ;;
    esac
}
if [[ -z ${SLURM_MPI_TYPE:-} ]] && needs_pmix && [[ $(srun --mpi=list 2>&1) == *pmix* ]]; then
    export SLURM_MPI_TYPE=pmix
fi

# --gpus-per-task and similar options would hide each rank's GPU from the others, and NCCL would abort. So srun is
# not told of them, the ranks see all of the job's GPUs on their node, and meshtune picks one for each.
placement=()
unset SLURM_TRES_PER_TASK
[[ ! ${SLURM_TRES_BIND:-} =~ gpu:(per_task|single) ]] || unset SLURM_TRES_BIND
if [[ -z ${SLURM_GPU_BIND:-}${SLURM_TRES_BIND:-} ]]; then
    unset SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU
    # Slurm 22.05 answers this option by unsetting CUDA_VISIBLE_DEVICES. Only a cgroup then hides other jobs' GPUs.
    if [[ $(site_setting TaskPlugin) == *cgroup* && $(site_setting ConstrainDevices) == yes ]]; then
        placement+=(--gpu-bind=none)
    fi
fi

if [[ ${SLURM_CPUS_PER_TASK:-2} == 2 ]]; then
    # Two CPUs are only the minimum. Where Slurm gave more, as on whole nodes, the ranks divide them all.
    unset SLURM_CPUS_PER_TASK
    placement+=("--cpu-bind=${SLURM_CPU_BIND:-none}")
else
    placement+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")
fi

# Rank 0, which runs on this host, says here why it stopped early.
MESHTUNE_STOP_FILE=$(mktemp)
export MESHTUNE_STOP_FILE
trap 'rm -f "$MESHTUNE_STOP_FILE"' EXIT

# Runs the ranks to their end, and passes on any request to stop as USR1: given TERM, srun would kill them unsaved.
run_ranks() {
    local launcher status
    # A clean stop also exits non-zero, so srun must not kill the other ranks when the first one exits. Ranks that
    # outlive a dead one by SLURM_WAIT seconds are killed. Without --export=ALL, srun would inherit --export=NONE from
    # sbatch and pass on no variables.
    srun --export=ALL --kill-on-bad-exit=0 --wait="${SLURM_WAIT:-60}" "${placement[@]}" "$binary" train "$@" &
    launcher=$!
    trap 'kill -USR1 "$launcher" 2>/dev/null' USR1 TERM
    # A trapped signal ends the wait early.
    while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
    wait "$launcher"
    status=$?
    trap '' USR1 TERM
    return "$status"
}

# Prints why a run that stopped with a checkpoint is not to be requeued, or nothing.
reason_not_to_requeue() {
    if ! grep -qxE 'cause=(signal|time-limit|stop-after)' "$MESHTUNE_STOP_FILE"; then
        echo "rank 0 did not say why it stopped"
    elif grep -qx 'cause=stop-after' "$MESHTUNE_STOP_FILE"; then
        echo "--stop-after asked for the stop"
    elif ! grep -qE '^steps_advanced=[1-9]' "$MESHTUNE_STOP_FILE"; then
        echo "no step was trained, so the next try might fare no better"
    elif [[ $(job_field BatchFlag) == 0 ]]; then
        echo "this is an interactive allocation"
    elif [[ $(job_field State) != RUNNING && $(job_field Reason) != TimeLimit ]]; then
        # A cancelled job shows as COMPLETING until this script ends.
        echo "Slurm does not show the job as running: it was cancelled, or Slurm requeues it itself"
    fi
}

status=0
run_ranks "$@" || status=$?
if ((status == 75)); then
    reason=$(reason_not_to_requeue)
    if [[ -n $reason ]]; then
        say "stopped with a checkpoint, and not requeueing: $reason. The same command resumes the run."
    else
        say "stopped with a checkpoint; requeueing job $job"
        scontrol requeue "$job" || say "Slurm refused to requeue. The same command resumes the run."
    fi
fi
exit "$status"
