#!/bin/sh
# A PostgreSQL on loopback, for tests. It trusts every local connection.
#
#   tools/postgres.sh run COMMAND...     Run COMMAND with a new server in $TURNKEEPER_TEST_DATABASE.
#   tools/postgres.sh pooled COMMAND...  The same, through PgBouncer in transaction mode.
#   tools/postgres.sh start DATA         Start a server in DATA, made if need be. Prints its URL.
#   tools/postgres.sh stop DATA [MODE]   MODE is fast, or immediate for a crash.
#   tools/postgres.sh pool FOLDER URL    Start PgBouncer before the server at URL. Prints its URL.
#   tools/postgres.sh unpool FOLDER      Stop that PgBouncer.
#
# It uses the pg_ctl on PATH, or else version 18. $POSTGRES_VERSION names another major version.
# A version that Debian's packages have not installed comes from conda-forge, with micromamba.
# PgBouncer is the package pgbouncer. Neither runs as root, so root's servers run as nobody.
set -eu

version=${POSTGRES_VERSION:-18}
if [ "$(id -u)" = 0 ]; then
    prefix=/var/cache/turnkeeper-postgres # The user nobody cannot read root's home.
    as_server() { (cd / && setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups "$@"); }
else
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/turnkeeper-postgres
    as_server() { "$@"; }
fi
[ "$version" = 18 ] || prefix=$prefix-$version

if [ -n "${POSTGRES_VERSION:-}" ] || ! pg_ctl=$(command -v pg_ctl); then
    pg_ctl=/usr/lib/postgresql/$version/bin/pg_ctl
    [ -x "$pg_ctl" ] || pg_ctl=$prefix/bin/pg_ctl
    if [ ! -x "$pg_ctl" ]; then
        (umask 022 && micromamba create -y -q -p "$prefix" --override-channels -c conda-forge \
            "postgresql=$version" >&2)
    fi
fi

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

servers_folder() {
    mkdir -p "$1"
    [ "$(id -u)" != 0 ] || chown nobody "$1"
    (cd "$1" && pwd)
}

start() {
    data=$(servers_folder "$1")
    if [ ! -f "$data/PG_VERSION" ]; then
        as_server "$pg_ctl" init -s -D "$data" -o '-U turnkeeper -A trust -E UTF8 --no-locale -N' >&2
        printf "%s\n" "listen_addresses = '127.0.0.1'" "unix_socket_directories = '$data'" \
            "port = $(free_port)" "wal_level = logical" >>"$data/postgresql.conf"
    fi
    as_server "$pg_ctl" start -s -w -D "$data" -l "$data/log" ${2:+-o "$2"} >&2 ||
        { cat "$data/log" >&2 && exit 1; }
    echo "postgresql://turnkeeper@127.0.0.1:$(sed -n 4p "$data/postmaster.pid")/postgres"
}

stop() {
    as_server "$pg_ctl" stop -s -w -D "$(cd "$1" && pwd)" -m "${2:-fast}"
}

# Each transaction gets the server's session that has waited longest, so none can count on the last.
pool() {
    pgbouncer=$(PATH=$PATH:/usr/sbin command -v pgbouncer) ||
        { echo "This needs PgBouncer: install the package pgbouncer." >&2 && exit 1; }
    folder=$(servers_folder "$1")
    server_port=${2##*:}
    if [ ! -f "$folder/pgbouncer.ini" ]; then
        printf '"%s" ""\n' turnkeeper shop >"$folder/users"
        printf "%s\n" "[databases]" "* = host=127.0.0.1 port=${server_port%%/*}" "[pgbouncer]" \
            "listen_addr = 127.0.0.1" "listen_port = $(free_port)" "unix_socket_dir =" \
            "auth_type = trust" "auth_file = $folder/users" "pool_mode = transaction" \
            "server_round_robin = 1" "server_login_retry = 1" "pidfile = $folder/pgbouncer.pid" \
            "logfile = $folder/pgbouncer.log" >"$folder/pgbouncer.ini"
        chmod a+r "$folder/users" "$folder/pgbouncer.ini"
    fi
    as_server "$pgbouncer" -d -q "$folder/pgbouncer.ini" >&2
    for _ in $(seq 200); do [ -s "$folder/pgbouncer.pid" ] || sleep 0.05; done
    [ -s "$folder/pgbouncer.pid" ] || { cat "$folder/pgbouncer.log" >&2 && exit 1; }
    port=$(sed -n 's/^listen_port = //p' "$folder/pgbouncer.ini")
    echo "postgresql://turnkeeper@127.0.0.1:$port/postgres"
}

unpool() {
    [ ! -f "$1/pgbouncer.pid" ] || kill -KILL "$(cat "$1/pgbouncer.pid")"
    rm -f "$1/pgbouncer.pid"
}

case "${1:-} $#" in
"start 2") start "$2" ;;
"stop 2" | "stop 3") stop "$2" "${3:-}" ;;
"pool 3") pool "$2" "$3" ;;
"unpool 2") unpool "$2" ;;
"run "[2-9] | "run "[1-9]?* | "pooled "[2-9] | "pooled "[1-9]?*)
    scratch=$(mktemp -d /tmp/turnkeeper-postgres.XXXXXX)
    trap 'unpool "$scratch"; [ ! -f "$scratch/postmaster.pid" ] || stop "$scratch" immediate
        rm -rf "$scratch"' EXIT
    trap 'exit 130' INT TERM
    url=$(start "$scratch" -F) # It is thrown away, so it need not sync.
    [ "$1" = run ] || url=$(pool "$scratch" "$url")
    shift
    TURNKEEPER_TEST_DATABASE=$url "$@"
    ;;
*) sed -n '4,9s/^# *//p' "$0" >&2 && exit 2 ;;
esac
