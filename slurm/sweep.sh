#!/usr/bin/env bash
# sbatch --array=1-N slurm/sweep.sh CONFIG SWEEP_FILE [overrides]     See docs/slurm.md.
# Task n trains with the overrides on the n-th line of SWEEP_FILE, not counting blank lines and comments.
#
# ---- Edit for your site. These are the resources of one run; modules and MPI are set in train.sh. ----
#SBATCH --job-name=meshtune-sweep
#SBATCH --time=04:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
##SBATCH --gpus-per-node=1
##SBATCH --mem=64G
##SBATCH --partition=gpu
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# MESHTUNE_ROOT=/path/to/checkout # default: the one that this script was submitted from
# ---- End of the site's part. ----
set -euo pipefail

fail() {
    local message=$*
    echo "sweep.sh: ${message//[[:cntrl:]]/ }" >&2
    exit 2
}

# Expands the escapes of $'TEXT' and adds the result to `word`. In the C locale, bash would not expand \u00e9.
add_unescaped() {
    local LC_ALL=C.UTF-8
    word+=${1@E}
}

# Adds the words of a line to `task_overrides`. It follows the shell's rules for quotes and comments, but expands and
# runs nothing.
split_line() {
    local LC_ALL=C rest=$1 word part
    local single="^'([^']*)'" double='^\$?"(([^"\]|\\.)*)"' dollar="^\\\$'(([^'\\]|\\\\.)*)'"
    local escaped='^\\(.)' plain="^([^[:blank:]'\"\\\$]+|\\\$)" escaped_in_double='^\\([$`"\])'
    while rest=${rest#"${rest%%[![:blank:]]*}"} && [[ -n $rest && $rest != \#* ]]; do
        word=
        while [[ $rest == [![:blank:]]* ]]; do
            if [[ $rest =~ $dollar ]]; then
                rest=${rest:${#BASH_REMATCH[0]}}
                part=${BASH_REMATCH[1]}
                add_unescaped "$part"
            elif [[ $rest =~ $double ]]; then
                rest=${rest:${#BASH_REMATCH[0]}} part=${BASH_REMATCH[1]}
                while [[ $part =~ $escaped_in_double || $part =~ ^(.[^\\]*) ]]; do
                    word+=${BASH_REMATCH[1]} part=${part:${#BASH_REMATCH[0]}}
                done
            elif [[ $rest =~ $single || $rest =~ $escaped || $rest =~ $plain ]]; then
                word+=${BASH_REMATCH[1]} rest=${rest:${#BASH_REMATCH[0]}}
            elif [[ $rest == \\ ]]; then
                fail "run $task of $sweep ends in a backslash, but a run must be on one line: $1"
            else
                fail "run $task of $sweep has a quote that is not closed: $1"
            fi
        done
        task_overrides+=("$word")
    done
}

[[ $# -ge 2 && -n ${SLURM_ARRAY_TASK_ID:-} ]] ||
    fail "usage: sbatch --array=1-N slurm/sweep.sh CONFIG SWEEP_FILE [overrides]"
config=$1 sweep=$2 task=$SLURM_ARRAY_TASK_ID
shift 2

[[ -f $sweep && -r $sweep ]] || fail "cannot read the sweep file $sweep"
mapfile -t lines < <(LC_ALL=C sed -E '1s/^\xEF\xBB\xBF//; s/\r$//; /^[[:space:]]*(#|$)/d' <"$sweep")
((task >= 1 && task <= ${#lines[@]})) ||
    fail "$sweep has ${#lines[@]} runs and none is number $task: submit with --array=1-${#lines[@]}"
line=${lines[task - 1]}

task_overrides=()
split_line "$line"

# The folder depends on no job id, so a requeue or a new submission finds its checkpoints.
name=${sweep##*/}
parent=runs/${name%.*}
common=()
for word in "$@"; do
    if [[ $word == output.dir=* ]]; then parent=${word#*=}; else common+=("$word"); fi
done
# The task also uploads to its own subfolder of remote.dir, unless its line sets remote.dir.
export MESHTUNE_REMOTE_SUBFOLDER=task-$task
for word in "${task_overrides[@]}"; do [[ $word != remote.dir=* ]] || MESHTUNE_REMOTE_SUBFOLDER=; done

if [[ -z ${MESHTUNE_ROOT:-} ]]; then
    # sbatch runs a copy in its spool folder, but remembers the original.
    unset "${!SQUEUE_@}" # a user's default filters could hide the job
    script=$(squeue --noheader --jobs="${SLURM_ARRAY_JOB_ID}_$task" --Format=Command:) || true
    MESHTUNE_ROOT=${script%/slurm/*}
    [[ -d $MESHTUNE_ROOT ]] || MESHTUNE_ROOT=$PWD
fi
[[ -f $MESHTUNE_ROOT/slurm/train.sh ]] || fail "$MESHTUNE_ROOT has no slurm/train.sh: set MESHTUNE_ROOT to the checkout"
export MESHTUNE_ROOT

echo "sweep.sh: run $task of ${#lines[@]}: ${line//[[:cntrl:]]/ }" >&2
exec bash "$MESHTUNE_ROOT/slurm/train.sh" "$config" "${common[@]}" "output.dir=$parent/task-$task" \
    "${task_overrides[@]}"
