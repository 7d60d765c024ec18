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

is_intact() {
    [ "$(sha256sum 2>/dev/null <"$1")" = "$sha256  -" ]
}

# Once inside, it uses only relative paths, so nobody can put another folder in its place.
enter_private() {
    mkdir -p "$1" && [ ! -L "$1" ] && cd "$1" && [ -O . ] && chmod 700 .
}

allows_programs() {
    probe=$(mktemp part.XXXXXX) || return
    chmod 700 "$probe" && [ -x "$probe" ]
    set -- $?
    rm -f "$probe"
    return "$1"
}

receive() {
    find . -type f \( -name 'rcp-cast-*' -o -name 'part.*' \) -mtime +30 -exec rm -f {} +
    part=$(mktemp part.XXXXXX) || fail "cannot write in $PWD"
    trap 'rm -f "$part"' EXIT
    trap 'exit 1' HUP PIPE TERM
    echo "$marker absent"
    head -c "$size" >"$part" || fail "cannot store rcp-cast in $PWD"
    is_intact "$part" || fail "rcp-cast has arrived in $PWD with a wrong SHA-256 hash"
    chmod 700 "$part"
    # Nodes may share this folder, and a file that one of them runs must not be replaced.
    ln "$part" "$copy" 2>/dev/null || is_intact "$copy" || mv -f "$part" "$copy"
    rm -f "$part"
    trap - EXIT HUP PIPE TERM
}

for installed in rcp-cast "$0/rcp-cast"; do
    [ "$("$installed" protocol 2>/dev/null </dev/null)" = "$version" ] && start "$installed" "$@"
done

command -v sha256sum >/dev/null || fail "there is no sha256sum to verify a copy of rcp-cast with"
home=$PWD copy=./rcp-cast-$sha256 mask=$(umask) is_inside=
umask 077
for folder in "${XDG_CACHE_HOME:-$HOME/.cache}/rcp-cast" "/tmp/rcp-cast-$(id -u)" "/var/tmp/rcp-cast-$(id -u)"; do
    { enter_private "$folder" && allows_programs; } 2>/dev/null && is_inside=yes && break
done
[ "$is_inside" ] || fail "neither ~/.cache, /tmp nor /var/tmp takes a private folder for programs"
{ [ -O "$copy" ] && is_intact "$copy"; } || receive
if ! said=$("$copy" protocol 2>&1 </dev/null) || [ "$said" != "$version" ]; then
    fail "this $(uname -sm) cannot run the sender's rcp-cast ($(printf %s "$said" | tr -cs '[:print:]' ' '))"
fi
umask "$mask"
start "$copy" "$@" "--pushed-in=$home"
