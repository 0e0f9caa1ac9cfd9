"""Several hosts in network namespaces."""

import shlex

import pytest
from launching import ISOLATED, LOFTNN, losses, run
from tiers import long

pytestmark = pytest.mark.system

# Runs in namespaces of its own, so the bridge, the mounts and every process end with it.
THREE_HOSTS = """
set -e
mount -t tmpfs none /run
ip link add hub type bridge && ip link set hub up
for n in 0 1 2; do
    ip netns add host$n
    ip link add port$n type veth peer name wire netns host$n
    ip link set port$n master hub up
    ip -n host$n link add decoy type bridge
    ip -n host$n address add 10.99.$n.1/24 dev decoy
    ip -n host$n address add 10.98.0.1$n/24 dev wire
    for device in lo decoy wire; do ip -n host$n link set $device up; done
done
echo "127.0.1.1 master" > /run/hosts0
echo "10.98.0.10 master" | tee /run/hosts1 > /run/hosts2
for n in 0 1 2; do
    RANK=$n LOCAL_RANK=0 WORLD_SIZE=3 MASTER_ADDR={master} MASTER_PORT=29500 \\
        ip netns exec host$n \\
        sh -c 'mount --bind /run/hosts$RANK /etc/hosts && exec "$@"' - {command} &
    ranks="$ranks $!"
done
for rank in $ranks; do wait $rank; done
"""


@pytest.mark.parametrize(
    "master",
    [long("10.98.0.10"), "master"],
    ids=["address", "name that rank 0 resolves to loopback"],
)
def test_three_hosts_train_together_with_only_the_five_variables(master):
    command = [*LOFTNN, "train", "gpt", "--steps", "20", "--parallelism", "pipeline"]
    script = THREE_HOSTS.format(master=master, command=shlex.join(command))
    series = losses(run(*ISOLATED, "bash", "-c", script).stdout)
    assert series[-1] < series[0] - 1
