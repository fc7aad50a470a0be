#!/bin/sh
# Install what `pytest -m web_clients` runs: the packages of docs/examples/web_chat, and OpenAI's
# Node SDK. It uses the Node that tools/openclaw.sh puts in DIR, or else the one on PATH (22 or later).
#
#   tools/web-clients.sh DIR
#   TURNKEEPER_TEST_WEB_CLIENTS=DIR pytest -m web_clients
set -eu

mkdir -p "${1:?usage: tools/web-clients.sh DIR}/web"
dir=$(cd "$1" && pwd)
PATH=$dir/node/bin:$PATH

cp "$(dirname "$0")/../docs/examples/web_chat/package.json" "$dir/web/"
npm install --prefix "$dir/web" --ignore-scripts --no-audit --no-fund --save-exact openai@7.83.0
