#!/bin/sh
# SageMaker runs the image with `serve`. `exec` lets SIGTERM reach the server.

# CUDA's compatibility libraries are for a driver that is too old for CUDA 13, and could break a newer one.
compat=${CUDA_COMPAT_DIR:-/usr/local/cuda/compat}
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom 1 '^[0-9]+')
if [ -e "$compat/libcuda.so.1" ] && [ -n "$driver" ] && [ "$driver" -lt 580 ]; then
    export LD_LIBRARY_PATH="$compat${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi

# Workers leave processes that only an init collects. SageMaker does not allow tini as the entry point itself.
init=$([ $$ = 1 ] && echo "tini --")

case "${1:-serve}" in
serve)
    [ $# -gt 0 ] && shift
    exec $init headrace serve "$@"
    ;;
-*)
    case "$* ${MODEL_ID:+--model-id}" in *--model-id*) export PORT="${PORT:-80}" ;; esac # As in TGI's image.
    exec $init headrace serve "$@"
    ;;
partition | train)
    echo "Headrace has no ahead-of-time '$1' step: it prepares a model when it loads it." >&2
    exit 1
    ;;
*)
    exec $init "$@"
    ;;
esac
