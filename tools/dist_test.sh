#!/usr/bin/env bash
# `swin-det test` in one process for each GPU. For several machines, set NNODES, NODE_RANK,
# MASTER_ADDR and PORT on each.
set -euo pipefail

if [ $# -lt 3 ]; then
  echo "usage: $0 CONFIG CHECKPOINT GPUS [flags of swin-det test]" >&2
  exit 2
fi

exec "${PYTHON:-python}" -m torch.distributed.run \
  --nproc-per-node "$3" --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
  -m swin_det test "${@:1:2}" --launcher pytorch "${@:4}"
