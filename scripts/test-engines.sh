#!/usr/bin/env bash
# Installs DeepSpeed, Horovod and Slurm, and tests against them. On Debian; as root the first time.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(cmake g++ iproute2 munge openmpi-bin slurm-client slurmctld slurmd)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi
venv/bin/pip install --quiet --editable '.[deepspeed]'
# DeepSpeed's first start compiles this, which takes longer than a test may.
PATH=$PWD/venv/bin:$PATH python -c 'from deepspeed.comm.torch import build_shm_op; build_shm_op()'
PYTHON=venv/bin/python scripts/install-horovod.sh

# Slurm and Open MPI do not start on a machine with loopback alone.
network='ip link set lo up && ip link add wire up type bridge &&
    ip address add 10.76.0.1/24 dev wire && "$@"'
as_root=$([ "$(id -u)" = 0 ] || echo --map-root-user)
PATH=$PATH:/usr/sbin unshare $as_root --net --mount --pid --kill-child --mount-proc \
    bash -c "$network; exit" - venv/bin/pytest -m engines "$@"
