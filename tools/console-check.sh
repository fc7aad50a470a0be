#!/bin/sh
# Type-check and lint the console. The checkers are installed in DIR, outside the tree. It uses the
# Node that tools/openclaw.sh puts in DIR, or else the one on PATH (22 or later).
#
#   tools/console-check.sh DIR
set -eu

mkdir -p "${1:?usage: tools/console-check.sh DIR}/console"
dir=$(cd "$1" && pwd)
PATH=$dir/console/node_modules/.bin:$dir/node/bin:$PATH
checkers="typescript@7.1.2 oxlint@1.100.0"

if [ "$(cat "$dir/console/installed" 2>/dev/null)" != "$checkers" ]; then
    # shellcheck disable=SC2086
    npm install --prefix "$dir/console" --ignore-scripts --no-audit --no-fund --save-exact $checkers
    echo "$checkers" >"$dir/console/installed"
fi

cd "$(dirname "$0")/../src/turnkeeper/server/console"
tsc --project jsconfig.json
# Handlers are assigned so that each can be replaced, and `__openclaw` is the wire's name.
oxlint --deny-warnings --deny correctness --deny suspicious --deny eqeqeq --deny no-var --deny prefer-const \
    --allow prefer-add-event-listener --allow no-underscore-dangle --allow consistent-function-scoping .
