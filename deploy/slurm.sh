#!/bin/bash
# Runs a fedgap study on a Ray cluster that lasts as long as one Slurm job; see docs/deployment.md.
# With fedgap's environment active, on a file system that the nodes share:
#
#   sbatch --nodes 4 --cpus-per-task 32 deploy/slurm.sh mine.toml --out runs/mine
#
# The arguments after the script go to `fedgap run`. If the time limit ends the job, submit the same
# command again: it resumes the run.
#SBATCH --job-name=fedgap
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
set -euo pipefail

# Slurm runs this script on the job's first node, which becomes Ray's head.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))  # two jobs may share a node
export RAY_ADDRESS=${nodes[0]}:$port

# Ray runs any code for whoever can reach it, so every node wants a token that only this job knows.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=${SLURM_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID  # on each node's own disk

# Ray would offer its tasks the whole node's memory, and not this job's allocation.
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))}
memory_option=()
if ((megabytes > 0)); then memory_option=(--memory=$((megabytes << 20))); fi

start_ray() {  # NODE OPTION...
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
    ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --object-store-memory=1000000000 \
    --min-worker-port=0 --max-worker-port=0 "${memory_option[@]}" "${@:2}" >&2 &
}
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
head=$!
until (: <"/dev/tcp/${nodes[0]}/$port") 2>/dev/null; do
  kill -0 "$head" 2>/dev/null || { echo "Ray's head did not start." >&2; exit 1; }
  sleep 1
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$RAY_ADDRESS"
done

# fedgap need not wait for the other nodes: it takes each one up as it joins.
fedgap run --runtime ray "$@"
