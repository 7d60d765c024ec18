# Runs on a node: finds an rcp-cast that suits the sender's, or has that one sent, and starts it.
# `push` sets $version, $size, $sha256 and $marker. $0 is its own folder, and "$@" the arguments.

fail() {
    echo "$*; install rcp-cast on the node, or name it with --remote-command"
    exit 1
}

start() {
    echo "$marker ready"
    exec "$@"
}

suits() {
    [ "$("$1" protocol 2>/dev/null </dev/null)" = "$version" ]
}

is_intact() {
    [ "$(sha256sum 2>/dev/null <"$1")" = "$sha256  -" ]
}

# Once inside, it uses only relative paths, so nobody can put another folder in its place.
enter_private() {
    mkdir -p "$1" && [ ! -L "$1" ] && cd "$1" && [ -O . ] && chmod 700 .
}

# The same path may be a stranger's on this node.
is_trusted() {
    me=$(id -u)
    [ "$(find -H "$1" -prune \( -user 0 -o -user "$me" \) ! -perm "-$2" ! -perm -002 2>/dev/null)" ]
}

is_usable() {
    [ -O "$copy" ] && [ -x "$copy" ] && is_intact "$copy"
}

# Makes $part, if there is room for the program and it could be run here.
reserve() {
    find . -type f \( -name 'rcp-cast-*' -o -name 'part.*' \) -mtime +30 -exec rm -f {} +
    part=$(mktemp part.XXXXXX) || return
    chmod 700 "$part" && [ -x "$part" ] && head -c "$size" /dev/zero >"$part" && return
    rm -f "$part"
    return 1
}

receive() {
    trap 'rm -f "$part"' EXIT
    trap 'exit 1' HUP PIPE TERM
    echo "$marker absent"
    head -c "$size" 1<>"$part" || fail "cannot store rcp-cast in $PWD"
    is_intact "$part" || fail "rcp-cast has arrived in $PWD with a wrong SHA-256 hash"
    # Nodes may share this folder, and a file that one of them runs must not be replaced.
    ln "$part" "$copy" 2>/dev/null || is_usable || mv -f "$part" "$copy"
    rm -f "$part"
    trap - EXIT HUP PIPE TERM
}

suits rcp-cast && start rcp-cast "$@"
is_trusted "$0" 002 && is_trusted "$0/rcp-cast" 020 && suits "$0/rcp-cast" && start "$0/rcp-cast" "$@"

command -v sha256sum >/dev/null || fail "there is no sha256sum to verify a copy of rcp-cast with"
home=$PWD copy=./rcp-cast-$sha256 mask=$(umask) is_inside= part=
umask 077
for folder in "${XDG_CACHE_HOME:-$HOME/.cache}/rcp-cast" "/tmp/rcp-cast-$(id -u)" "/var/tmp/rcp-cast-$(id -u)"; do
    { part= && enter_private "$folder" && { is_usable || reserve; }; } 2>/dev/null && is_inside=yes && break
done
[ "$is_inside" ] || fail "neither ~/.cache, /tmp nor /var/tmp has room for a program in a private folder"
[ -z "$part" ] || receive
if ! suits "$copy"; then
    said=$("$copy" protocol 2>&1 </dev/null | tr -cs '[:print:]' ' ')
    fail "this $(uname -sm) cannot run the sender's rcp-cast (${said% })"
fi
umask "$mask"
start "$copy" "$@" "--pushed-in=$home"
