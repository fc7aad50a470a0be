#!/bin/sh
# Install MCP's reference server, which `pytest -m mcp` runs, and Node 24 for it.
# Needs micromamba. Whatever is already in DIR is left as it is.
#
#   tools/mcp-server.sh DIR
#   TURNKEEPER_TEST_MCP=DIR unshare --net --map-root-user \
#     sh -c 'ip link set lo up && pytest -m mcp'
#
# The server listens on every address, so the tests run in a network of their own.
set -eu

mkdir -p "${1:?usage: tools/mcp-server.sh DIR}"
dir=$(cd "$1" && pwd)
PATH=$dir/node/bin:$PATH

[ -x "$dir/node/bin/node" ] ||
    micromamba create --yes --quiet --prefix "$dir/node" --channel conda-forge 'nodejs=24'

# npm writes the hidden lock file last, so an install that was cut short is done again.
[ -f "$dir/mcp/node_modules/.package-lock.json" ] ||
    npm install --prefix "$dir/mcp" --ignore-scripts --no-audit --no-fund --save-exact \
        @modelcontextprotocol/server-everything@2026.8.31
