#!/bin/sh
# Install what `pytest -m openclaw` runs: Node 24, two releases of OpenClaw and openclaw-node.
# Needs micromamba. Whatever is already in DIR is left as it is.
#
#   tools/openclaw.sh DIR
#   TURNKEEPER_TEST_OPENCLAW=DIR unshare --net --map-root-user \
#     sh -c 'ip link set lo up && pytest -m openclaw'
set -eu

mkdir -p "${1:?usage: tools/openclaw.sh DIR}"
dir=$(cd "$1" && pwd)
PATH=$dir/node/bin:$PATH

[ -x "$dir/node/bin/node" ] ||
    micromamba create --yes --quiet --prefix "$dir/node" --channel conda-forge 'nodejs=24'

# npm writes the hidden lock file last, so an install that was cut short is done again.
package() {
    grep -qs "\"version\": \"$3\"" "$dir/$1/node_modules/$2/package.json" &&
        [ -f "$dir/$1/node_modules/.package-lock.json" ] ||
        npm install --prefix "$dir/$1" --ignore-scripts --no-audit --no-fund --save-exact "$2@$3"
}

package oc7 openclaw 2026.7.35
package oc9 openclaw 2026.9.6
package ocnode openclaw-node 0.14.0
