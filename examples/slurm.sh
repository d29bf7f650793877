#!/bin/bash
# Trains in as many Slurm allocations as the run needs, by requeueing itself until the run is finished:
#
#     sbatch --nodes=4 --gpus-per-node=8 examples/slurm.sh recipe.yaml runs/mine layout.replicas=auto
#
# The arguments are the recipe, the run folder, and any others for `ductile train`. Set RANKS_PER_NODE to train on CPUs,
# or on fewer than all of a node's GPUs. The signal must come early enough for one round and one save.
#
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# One node's part. Slurm kills all that is left of a task when it exits, so this stays until the save is committed.
train_on_node() {
    local recipe=$1 output=$2 signalled=
    shift 2
    # With proctrack/cgroup, Slurm signals only this shell, which runs a trap at once only while it is in `wait`.
    trap 'signalled=yes; kill -USR1 $!' USR1
    trap 'signalled=yes; kill -TERM $!' TERM
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
        --rdzv-backend c10d --rdzv-endpoint "$RENDEZVOUS" --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
        --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
        -m ductile train "$recipe" "output=$output" "$@" &
    wait $!
    local code=$?
    trap '' USR1 TERM
    wait
    ductile status --wait "$output" > /dev/null 2>&1
    [[ $signalled ]] || return "$code" # torchrun reports a signal as a failure, even if the ranks have saved.
}

if (($# < 2)); then
    echo "usage: sbatch [options] slurm.sh RECIPE.yaml RUN_FOLDER [arguments for ductile train]" >&2
    exit 2
fi
export -f train_on_node
export RENDEZVOUS=${RENDEZVOUS:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):29500}

before=$(ductile status "$2" 2> /dev/null)
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" bash -c 'train_on_node "$@"' bash "$@" || exit
after=$(ductile status "$2")
code=$?
echo "$after"
((code == 3)) || exit "$code"
if [[ $after == "$before" || $after == *"no checkpoint" ]]; then
    echo "This allocation saved nothing new, so the job is not requeued." >&2
    exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
