# Sourced, with SKATE_FOLDER set, before each command that skate runs for a cluster's member.

# Also the mark by which stop.sh knows the processes that are ours.
export SKATE_FOLDER

# A link that leads nowhere, or to a stranger's folder, is from before a reboot.
if [ ! -O "$SKATE_FOLDER/temp/" ]; then
    RAY_TMPDIR=$(mktemp -d -p "${RAY_TMPDIR:-${TMPDIR:-/tmp}}" skate-cluster-XXXXXXXX) &&
        ln -sfn "$RAY_TMPDIR" "$SKATE_FOLDER/temp" || return
fi
export RAY_TMPDIR="$(readlink "$SKATE_FOLDER/temp")"

unset RAY_ADDRESS RAY_AUTH_TOKEN
export RAY_AUTH_TOKEN_PATH="$SKATE_FOLDER/token"
export PYTHONPATH="$SKATE_FOLDER/kit/startup:$SKATE_FOLDER/code${PYTHONPATH:+:$PYTHONPATH}"
export PATH="$SKATE_FOLDER/kit/bin:$PATH"

# Unlike PATH, functions still win after a command has activated an environment that has Ray.
skate() { "$SKATE_FOLDER/kit/bin/skate" "$@"; }
ray() { skate "$@"; }
export -f skate ray
