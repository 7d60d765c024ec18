# Every command on every link. Arguments: the MTU, and the mode that the xdp link must be in.
mtu=$1
declare -A modes=([zero-copy]='zero-copy' [copy]='copy mode' [generic]='copy mode, generic hook')
plain_hosts 3 "$mtu"

for link in packet udp xdp; do
    export RCP_LINK=$link
    check "$link: rcp-cat" cat_arrives h1 h2
    check "$link: rcp-cast to two hosts" cast_arrives h1 h2,h3
    serve h2
    check "$link: doctor" prints "replies on the $link link" doctor h1 h2:7000
    check "$link: round trips" on h1 rcp-bench lat h2:7000 --time 0.2s
    check "$link: bulk" on h1 rcp-bench bw h2:7000 --time 0.2s --size 64KiB
    [[ $link != xdp ]] || check "xdp: ${modes[$2]}" prints "eth0 \(${modes[$2]}\)" on h2 rcp-ctl stat
    stop "$server"
done
