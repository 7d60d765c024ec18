# A VLAN and its parent are two networks, with the same MAC address and the same port numbers.
plain_hosts 2

add_vlan() {
    ip -n "$1" link add v5 link eth0 type vlan id 5
    bring_up "$1" v5 5
}

# The server has port 7000 of the parent, and the listener that of the VLAN.
keeps_apart() {
    await_ping h1 10.0.5.2 &&
        port=7000 cat_arrives h1 "${1:-h2}" --interface v5 &&
        on h1 rcp-bench lat h2:7000 --interface eth0 --time 0.2s
}

add_vlan h1
serve h2 --interface eth0 --link xdp
add_vlan h2
check "a VLAN that is added beside xdp keeps its frames" keeps_apart
stop "$server"

serve h2 --interface eth0 --link xdp
check "so does one that was there before" keeps_apart
stop "$server"

if on h2 ethtool -k eth0 | grep -qx 'rx-vlan-offload: on'; then
    check "doctor names the stripping of tags, and the remedy" \
        prints 'warn +xdp .*VLAN.*ethtool -K eth0 rxvlan off' doctor h2 --interface eth0 --link xdp
    on h2 ethtool -K eth0 rxvlan off
    check "with that, xdp takes its own frames" \
        eventually prints 'ok +xdp ' doctor h2 --interface eth0 --link xdp
    serve h2 --interface eth0 --link xdp
    check "and only those" keeps_apart
    on h2 ethtool -K eth0 rxvlan on
    check "also if stripping is turned on again" keeps_apart
    stop "$server"
fi

for link in packet udp xdp; do
    await_ping h1 10.0.5.2
    check "$link on the VLAN: rcp-cat" cat_arrives h1 h2 --interface v5 --link "$link"
done
check "rcp-cast on the VLAN" cast_arrives h1 h2 --interface v5
serve h2 --interface v5 --link xdp
check "IP passes beside xdp on the VLAN" ip_passes h1 h2 10.0.5.2
stop "$server"

ip netns add h3
ip -n h2 link set v5 netns h3
ip -n h3 link set v5 up
ip -n h3 address add 10.0.5.2/24 dev v5
serve h2 --interface eth0 --link xdp
check "a VLAN in a container keeps its frames" keeps_apart h3
