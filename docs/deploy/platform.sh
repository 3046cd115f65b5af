#!/usr/bin/env bash
# Start Redis, a fine-tuning worker and the server, and stop them together: platform.sh [OPTION...]
# The options go to `maskwell serve`.
set -euo pipefail
if ! command -v redis-server >/dev/null; then
  echo "Redis is not installed; on Debian or Ubuntu, run: sudo apt-get install redis-server" >&2
  exit 2
fi
previous=
for option in "$@"; do # the worker needs the server's repository
  [ "$previous" != --repository ] || export MASKWELL_REPOSITORY=$option
  [[ $option != --repository=* ]] || export MASKWELL_REPOSITORY=${option#*=}
  previous=$option
done
home=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$home"' EXIT
trap 'exit 130' INT TERM

# Jobs are kept in the repository, so this Redis needs no file, and a socket keeps it private.
# When it is full, it drops entries that expire, such as cached results, and keeps the jobs' queue.
redis-server --port 0 --unixsocket "$home/redis" --save '' --loglevel warning \
  --maxmemory 256mb --maxmemory-policy volatile-lru >/dev/null &
until [ -S "$home/redis" ]; do kill -0 $! && sleep 0.1 || exit 1; done
export MASKWELL_REDIS=unix://$home/redis
if [ -z "${MASKWELL_ADMIN_KEY:-}" ]; then
  MASKWELL_ADMIN_KEY=$(python3 -c 'import secrets; print(secrets.token_hex(24))')
  export MASKWELL_ADMIN_KEY
  echo "The admin key is $MASKWELL_ADMIN_KEY"
fi
maskwell worker &
maskwell serve --fine-tuning "$@" &
wait -n
