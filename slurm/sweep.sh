#!/usr/bin/env bash
# sbatch --array=1-N slurm/sweep.sh CONFIG SWEEP_FILE [overrides]     See docs/slurm.md.
# Task n trains with the overrides of the n-th run of SWEEP_FILE. A line is one run, and a line that starts with the word
# `grid` is one for each combination of its keys' values.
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

# Sets `words` to those of a line. It follows the shell's rules for quotes and comments, but expands and
# runs nothing.
split_line() {
    local LC_ALL=C rest=$1 word part
    local single="^'([^']*)'" double='^\$?"(([^"\]|\\.)*)"' dollar="^\\\$'(([^'\\]|\\\\.)*)'"
    local escaped='^\\(.)' plain="^([^[:blank:]'\"\\\$]+|\\\$)" escaped_in_double='^\\([$`"\])'
    words=()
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
                fail "a line of $sweep ends in a backslash, but a run must be on one line: $1"
            else
                fail "a line of $sweep has a quote that is not closed: $1"
            fi
        done
        words+=("$word")
    done
}

# Sets `combinations` to the number of a grid line's runs, and `words` to the overrides of the one with this index, from
# 0. A key's values are those that the line gives it, and the last key changes fastest.
split_grid() {
    local LC_ALL=C word key keys=() values at all
    split_line "$1"
    all=("${words[@]:1}") words=() combinations=1
    for word in "${all[@]}"; do
        for key in "${keys[@]}"; do [[ $key != "${word%%=*}" ]] || continue 2; done
        keys+=("${word%%=*}")
    done
    for ((at = ${#keys[@]} - 1; at >= 0; at--)); do
        values=()
        for word in "${all[@]}"; do [[ ${word%%=*} != "${keys[at]}" ]] || values+=("$word"); done
        words=("${values[$2 / combinations % ${#values[@]}]}" "${words[@]}")
        ((combinations *= ${#values[@]}, combinations <= 1000000)) || fail "a grid of $sweep has over a million runs"
    done
}

[[ $# -ge 2 ]] || fail "usage: sbatch --array=1-N slurm/sweep.sh CONFIG SWEEP_FILE [overrides]"
config=$1 sweep=$2 task=${SLURM_ARRAY_TASK_ID:-0}
shift 2

[[ -f $sweep && -r $sweep ]] || fail "cannot read the sweep file $sweep"
mapfile -t lines < <(LC_ALL=C sed -E '1s/^\xEF\xBB\xBF//; s/\r$//; /^[[:space:]]*(#|$)/d' <"$sweep")
runs=0 words=() task_overrides=()
for line in "${lines[@]}"; do
    combinations=1
    if [[ $line =~ ^[[:blank:]]*grid[[:blank:]] ]]; then
        split_grid "$line" $((task > runs ? task - runs - 1 : 0))
    elif ((task == runs + 1)); then
        split_line "$line"
    fi
    ((task <= runs || task > runs + combinations)) || task_overrides=("${words[@]}")
    ((runs += combinations))
done
((task >= 1 && task <= runs)) || fail "$sweep has $runs runs: submit it with sbatch --array=1-$runs"

# The folder depends on no job id, so a requeue or a new submission finds its checkpoints. Unless the user names one
# here, the binary puts the task below the config's output.dir, if that has one.
name=${sweep##*/}
parent=runs/${name%.*}
export MESHTUNE_SWEEP_DEFAULT_FOLDER=1
common=()
for word in "$@"; do
    if [[ $word == output.dir=* ]]; then parent=${word#*=}; else common+=("$word"); fi
done
for word in "$@" "${task_overrides[@]}"; do [[ $word != output.dir=* ]] || MESHTUNE_SWEEP_DEFAULT_FOLDER=; done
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

line=${task_overrides[*]}
echo "sweep.sh: run $task of $runs: ${line//[[:cntrl:]]/ }" >&2
exec bash "$MESHTUNE_ROOT/slurm/train.sh" "$config" "${common[@]}" "output.dir=$parent/task-$task" \
    "${task_overrides[@]}"
