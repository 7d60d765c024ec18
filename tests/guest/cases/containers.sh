# A container on macvlan, which gets frames of every kind, and on ipvlan, which gets only IP.
give_nic 1 h1
bring_up h1 eth0
give_nic 2 machine
ip -n machine link set eth0 up
ip netns add h2

attach() {
    ip -n machine link add child link eth0 netns h2 type "$@"
    bring_up h2 child
    ip -n h1 neighbour flush all
    await_ping h1 10.0.0.2
}

attach macvlan mode bridge
for link in packet udp xdp; do
    check "macvlan, $link: rcp-cat" cat_arrives h1 h2 --link "$link"
done
check "macvlan: rcp-cast" cast_arrives h1 h2
ip -n h2 link delete child

attach ipvlan mode l2
refusal='ipvlan.*--link udp'
serve h1
for link in packet xdp; do
    check "ipvlan, $link: refused" exits 1 "$refusal" on h2 rcp-cat h1:7000 --link "$link"
    check "ipvlan, $link: doctor says why" exits 1 "FAIL +interface .*$refusal" doctor h2 --link "$link"
done
stop "$server"
check "ipvlan, udp: rcp-cat" cat_arrives h1 h2 --link udp
check "ipvlan, udp: rcp-cast" cast_arrives h1 h2 --link udp

# The containers' own host may have its address on a bridge.
give_nic 3 h3
ip -n h3 link add br0 type bridge
ip -n h3 link set eth0 master br0 up
bring_up h3 br0
await_ping h1 10.0.0.3
for link in packet udp xdp; do
    check "bridge, $link: rcp-cat" cat_arrives h1 h3 --link "$link"
done
