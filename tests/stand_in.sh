#!/usr/bin/env bash
# Mocks one rank of `meshtune train` for the tests of the Slurm scripts, and records its start in the working folder.
#   STAND_IN_EXIT    exit at once with this code (75: as a stop, for STAND_IN_CAUSE); otherwise train until signalled
#   STAND_IN_STEPS   the steps that a stop reports
#   STAND_IN_KILLED  this rank dies
# A file named finish, or finish-N for array task N, ends the training.
task=${SLURM_ARRAY_TASK_ID:-0}

stop() {
    trap '' USR1 TERM
    # Rank 0 exits last, so that the tests notice a launcher that kills it because of the others' exit code.
    if [[ $SLURM_PROCID == 0 ]]; then
        sleep 1
        printf 'cause=%s\nsteps_advanced=%s\n' "$1" "${STAND_IN_STEPS:-3}" >"${MESHTUNE_STOP_FILE:-/dev/null}"
    fi
    touch "saved-$record"
    exit 75
}

record=$task-${SLURM_RESTART_COUNT:-0}-$SLURM_PROCID
trap 'stop signal' USR1 TERM
echo "${CUDA_VISIBLE_DEVICES:-}" >"gpus-$record"
printf '%s\0' "$SLURMD_NODENAME" "$SLURM_CPUS_ON_NODE" "$@" >".$record"
mv ".$record" "started-$record"

[[ ${STAND_IN_KILLED:-} != "$SLURM_PROCID" ]] || kill -KILL $$
[[ ${STAND_IN_EXIT:-} != 75 ]] || stop "$STAND_IN_CAUSE"
[[ -z ${STAND_IN_EXIT:-} ]] || exit "$STAND_IN_EXIT"
until [[ -e finish || -e finish-$task ]]; do sleep 0.1; done
