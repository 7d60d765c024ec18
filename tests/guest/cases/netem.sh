# Everything arrives over a path that delays, loses, reorders, repeats and damages frames.
plain_hosts 3

# UDP's checksum must be made before the damage is done, and not by the NIC afterwards.
for host in h1 h2 h3; do on "$host" ethtool -K eth0 tx off >/dev/null 2>&1; done

has_passed_netem() { on h1 tc -s qdisc show dev eth0 | grep -E 'Sent [0-9]{7}'; }

for fault in \
    'delay 40ms 5ms' \
    'delay 5ms reorder 25%' \
    'delay 2ms loss gemodel 2% 30%' \
    'delay 1ms duplicate 5% corrupt 2%'; do
    # shellcheck disable=SC2086
    for host in h1 h2 h3; do on "$host" tc qdisc add dev eth0 root netem $fault; done
    check "$fault: rcp-cat on packet" cat_arrives h1 h2
    check "$fault: the frames went through netem" has_passed_netem
    check "$fault: rcp-cat on udp" cat_arrives h1 h2 --link udp
    check "$fault: rcp-cast" cast_arrives h1 h2,h3
    for host in h1 h2 h3; do on "$host" tc qdisc delete dev eth0 root; done
done
