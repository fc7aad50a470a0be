#!/bin/sh
# Install the servers and models that the `real_model` tests use. Steps that are done are skipped.
#
#   tools/model-servers.sh DIR && TURNKEEPER_TEST_SERVERS=DIR uv run --extra local pytest -m real_model
#
# DIR gets ll/ (llama-server), ol/ (Ollama), ollama-models/, smol.gguf (SmolLM2-135M-Instruct,
# which is quick) and granite.gguf (granite-4.0-350m, which calls tools).
# Needs micromamba and uv.
set -eu

[ $# = 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
mkdir -p "$1"
dir=$(cd "$1" && pwd)
project=$(cd "$(dirname "$0")/.." && pwd)

# Separate prefixes: beside llama.cpp, Ollama links the wrong libggml and crashes.
install() {
    [ -x "$dir/$1/bin/$2" ] || micromamba create -y -q -p "$dir/$1" --override-channels -c conda-forge "$3"
}
install ll llama-server 'llama.cpp=9222=cpu*'
install ol ollama 'ollama=0.24.0=cpu*'

[ -f "$dir/granite.gguf" ] || uv run -q --project "$project" --extra local --with 'gguf==0.19.0' \
    python "$project/tools/granite_gguf.py" "$dir/granite.gguf"

[ -f "$dir/smol.gguf" ] && [ -d "$dir/ollama-models" ] && exit 0

work=$(mktemp -d "$dir/convert.XXXXXX")
trap 'rm -rf "$work"' EXIT
uv run -q --project "$project" --extra local python - "$work/weights" <<'PYTHON'
import shutil, sys
from huggingface_hub import snapshot_download

files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
shutil.copytree(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files), sys.argv[1])
PYTHON
# One thread, so that two tests can run at once on two cores.
printf '%s\n' 'FROM ./weights' 'PARAMETER num_thread 1' > "$work/Modelfile"

# Ollama converts the weights. Its home is the scratch folder, so that it leaves no key behind.
cat > "$work/convert.sh" <<'SHELL'
set -eu
"$ollama" serve > serve.log 2>&1 &
server=$!
trap 'kill $server; wait $server || true' EXIT
tries=0
until grep -q 'Listening on' serve.log; do
    tries=$((tries + 1))
    [ $tries -lt 300 ] || { cat serve.log >&2; exit 1; }
    sleep 0.1
done
OLLAMA_HOST=$(sed -n 's/.*Listening on \([0-9.:]*\).*/\1/p' serve.log)
"$ollama" create smol -q q8_0 -f Modelfile > create.log 2>&1 || { cat create.log >&2; exit 1; }
cp "$("$ollama" show smol --modelfile | sed -n 's/^FROM //p')" smol.gguf
SHELL
set -- env HOME="$work" ollama="$dir/ol/bin/ollama" OLLAMA_NO_CLOUD=1 OLLAMA_HOST=127.0.0.1:0 \
    OLLAMA_MODELS="$work/models" sh convert.sh
if unshare --map-root-user --net ip link set lo up 2>/dev/null; then
    set -- unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
(cd "$work" && "$@")

rm -rf "$dir/ollama-models"
mv "$work/models" "$dir/ollama-models"
mv "$work/smol.gguf" "$dir/smol.gguf"
