#!/bin/bash
# Run a command as an MPICH job on two "hosts": network namespaces joined by a virtual cable.
# They lie in a private user namespace, so this needs no privileges and leaves nothing behind.
#   tests/distributed/two_hosts.sh python -m tests.distributed.member training_on_a_mesh
set -e
if [ "$1" = --on ]; then # how mpiexec starts its proxy on a host, in place of ssh
    exec ip netns exec "$2" unshare --uts sh -c 'hostname "$0" && exec sh -c "$*"' "${@:2}"
elif [ "$1" != --inside ]; then
    exec unshare --user --map-root-user --net --mount "$0" --inside "$@"
fi
mount -t tmpfs none /run
first=10.77.0.1 second=10.77.0.2
ip netns add $first && ip netns add $second
ip link add cable netns $first type veth peer name cable netns $second
for host in $first $second; do
    ip -n $host address add $host/24 dev cable
    ip -n $host link set lo up && ip -n $host link set cable up
done
for host in $first $second; do # a link takes a moment to come up
    until ip -n $host link show cable | grep -q 'state UP'; do sleep 0.1; done
done
printf '#!/bin/sh\nexec %q --on "$@"\n' "$(realpath "$0")" > /run/launch && chmod +x /run/launch
export FI_PROVIDER=tcp FI_TCP_IFACE=cable UCX_TLS=tcp,self UCX_NET_DEVICES=cable
exec ip netns exec $first mpiexec -launcher rsh -launcher-exec /run/launch -iface cable \
    -hosts $first,$second -n 2 "${@:2}"
