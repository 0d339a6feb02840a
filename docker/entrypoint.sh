#!/bin/sh
# SageMaker runs the image with `serve`. `exec` lets SIGTERM reach the server.
case "${1:-serve}" in
serve)
    [ $# -gt 0 ] && shift
    exec headrace serve "$@"
    ;;
-*)
    case "$* ${MODEL_ID:+--model-id}" in *--model-id*) export PORT="${PORT:-80}" ;; esac # As in TGI's image.
    exec headrace serve "$@"
    ;;
partition | train)
    echo "Headrace has no ahead-of-time '$1' step: it prepares a model when it loads it." >&2
    exit 1
    ;;
*)
    exec "$@"
    ;;
esac
