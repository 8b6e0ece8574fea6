#!/usr/bin/env bash
# run-ranks COUNT FIRST_PORT FLAGS...: a worker for each GPU, until any of them ends. They share a
# container so that NCCL can connect their GPUs directly.
trap '' HUP
trap 'exit 0' TERM
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
for ((gpu = 0; gpu < $1; gpu++)); do
  cistern-worker-cuda --gpu "$gpu" --listen "0.0.0.0:$(($2 + gpu))" "${@:3}" &
done
wait -n
