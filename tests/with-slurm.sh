#!/usr/bin/env bash
# Starts a one-node Slurm on 127.0.0.1, runs the given command against it, and stops it again.
# Needs Debian's slurmctld, slurmd, slurm-client and munge, and root. It has no accounting, so no sacct.
set -euo pipefail

home=$(mktemp -d)
chmod 755 "$home"
daemons=()
stop() {
  scancel --user="$(id -un)" 2>/dev/null || true
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$home"
}
trap stop EXIT

node=$(hostname -s)
export SLURM_CONF=$home/slurm.conf MECHPROBE_TEST_SLURM=1
cat >"$SLURM_CONF" <<CONF
ClusterName=mechprobe
SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/munge
AuthInfo=socket=$home/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillWait=2
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
NodeName=$node NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
mkdir "$home/state" "$home/spool"

mungekey --create --keyfile="$home/munge.key"
munged --foreground --force --key-file="$home/munge.key" --socket="$home/munge.socket" \
  --pid-file="$home/munge.pid" --seed-file="$home/munge.seed" 2>"$home/munged.log" &
daemons+=($!)
for _ in $(seq 50); do [ -S "$home/munge.socket" ] && break; sleep 0.1; done
slurmctld -D 2>"$home/slurmctld.log" &
daemons+=($!)
slurmd -D 2>"$home/slurmd.log" &
daemons+=($!)

for _ in $(seq 30); do
  if [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
echo "Slurm did not come up:" >&2
tail -n 20 "$home"/*.log >&2
exit 1
