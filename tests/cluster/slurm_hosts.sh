#!/bin/bash
# Real Slurm on two hosts, each with its own name, address and temporary folder. It must run as the first process of new
# network, PID, mount and UTS namespaces: nothing there reaches any other machine, and all of it ends with them.
set -euo pipefail
test $$ = 1
folder=$1  # For the logs. The second argument is a folder below /run/scratch, to make on each host.
mount -t tmpfs none /run
mkdir /run/scratch /run/munge
hostname login
printf '127.0.0.1 localhost\n10.77.0.1 login\n10.77.0.11 node1\n10.77.0.12 node2\n' > /run/hosts
mount --bind /run/hosts /etc/hosts
ip link set lo up
ip link add bridge0 type bridge
ip address add 10.77.0.1/24 dev bridge0
ip link set bridge0 up

(umask 077; head -c 256 /dev/urandom > /run/munge/key)
munged --force --key-file /run/munge/key --socket /run/munge/socket --pid-file /run/munge/pid \
    --log-file /run/munge/log --seed-file /run/munge/seed
cat > "$SLURM_CONF" <<CONFIG
ClusterName=test
SlurmctldHost=login(10.77.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge/socket
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
NodeName=node1 NodeAddr=10.77.0.11 CPUs=4 RealMemory=16000
NodeName=node2 NodeAddr=10.77.0.12 CPUs=4 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
CONFIG
mkdir /run/slurm-state
slurmctld
for number in 1 2; do
    node=node$number
    ip netns add $node
    ip link add link$number type veth peer name eth0 netns $node
    ip link set link$number master bridge0 up
    ip -n $node address add 10.77.0.1$number/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    nsenter --net=/run/netns/$node unshare --uts --mount bash -ec \
        "hostname $node; mount -t tmpfs none /run/scratch; mkdir -p $2;
         mount -t tmpfs none /dev/shm; slurmd -N $node"
done
until [ "$(sinfo --noheader --states idle --format %D)" = 2 ]; do sleep 0.2; done
echo ready
# The test ends these namespaces by closing this pipe.
read -r || true
