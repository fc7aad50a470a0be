#!/bin/sh
# A PostgreSQL on loopback, for tests. It trusts every local connection.
#
#   tools/postgres.sh run COMMAND...    Run COMMAND with a new server in $TURNKEEPER_TEST_DATABASE.
#   tools/postgres.sh start DATA        Start a server in DATA, made if need be. Prints its URL.
#   tools/postgres.sh stop DATA [MODE]  MODE is fast, or immediate for a crash.
#
# It uses the pg_ctl on PATH, or else installs conda-forge's with micromamba.
# PostgreSQL refuses to run as root, so root's server runs as nobody.
set -eu

if [ "$(id -u)" = 0 ]; then
    prefix=/var/cache/turnkeeper-postgres # The user nobody cannot read root's home.
    as_server() { (cd / && setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups "$@"); }
else
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/turnkeeper-postgres
    as_server() { "$@"; }
fi

if ! pg_ctl=$(command -v pg_ctl); then
    pg_ctl=$prefix/bin/pg_ctl
    if [ ! -x "$pg_ctl" ]; then
        (umask 022 && micromamba create -y -q -p "$prefix" --override-channels -c conda-forge \
            'postgresql=18' >&2)
    fi
fi

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

start() {
    mkdir -p "$1"
    data=$(cd "$1" && pwd)
    if [ ! -f "$data/PG_VERSION" ]; then
        [ "$(id -u)" != 0 ] || chown nobody "$data"
        as_server "$pg_ctl" init -s -D "$data" -o '-U turnkeeper -A trust -E UTF8 --no-locale -N' >&2
        printf "%s\n" "listen_addresses = '127.0.0.1'" "unix_socket_directories = '$data'" \
            "port = $(free_port)" >>"$data/postgresql.conf"
    fi
    as_server "$pg_ctl" start -s -w -D "$data" -l "$data/log" ${2:+-o "$2"} >&2 ||
        { cat "$data/log" >&2 && exit 1; }
    echo "postgresql://turnkeeper@127.0.0.1:$(sed -n 4p "$data/postmaster.pid")/postgres"
}

stop() {
    as_server "$pg_ctl" stop -s -w -D "$(cd "$1" && pwd)" -m "${2:-fast}"
}

case "${1:-} $#" in
"start 2") start "$2" ;;
"stop 2" | "stop 3") stop "$2" "${3:-}" ;;
"run "[2-9] | "run "[1-9]?*)
    shift
    scratch=$(mktemp -d /tmp/turnkeeper-postgres.XXXXXX)
    trap '[ ! -f "$scratch/postmaster.pid" ] || stop "$scratch" immediate; rm -rf "$scratch"' EXIT
    trap 'exit 130' INT TERM
    TURNKEEPER_TEST_DATABASE=$(start "$scratch" -F) # It is thrown away, so it need not sync.
    export TURNKEEPER_TEST_DATABASE
    "$@"
    ;;
*) sed -n '4,6s/^# *//p' "$0" >&2 && exit 2 ;;
esac
