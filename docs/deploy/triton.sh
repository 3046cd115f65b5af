#!/usr/bin/env bash
# Start a real Triton with no container: triton.sh REPOSITORY [GRPC_PORT [TRITON_OPTION...]]
# It comes from NVIDIA's pytriton wheel, which has only the Python back end and needs x86-64 Linux
# with glibc 2.35. The first python3 on PATH must have Maskwell installed.
set -euo pipefail
repository=$1 port=${2:-8001}
home=${XDG_CACHE_HOME:-$HOME/.cache}/maskwell/pytriton-0.7.0-$(python3 -c 'import sys; print(*sys.version_info[:2], sep=".")')
server=pytriton/tritonserver

if [ ! -d "$home" ]; then # unpacked and not installed, as it would downgrade NumPy
  mkdir -p "$(dirname "$home")"
  draft=$(mktemp -d "$home.XXXXXX")
  trap 'rm -rf "$draft"' EXIT
  python3 -m pip download --quiet --no-deps --only-binary=:all: --dest "$draft" nvidia-pytriton==0.7.0
  python3 -m zipfile --extract "$draft"/*.whl "$draft"
  rm "$draft"/*.whl
  cp "$draft/$server/python_backend_stubs/${home##*-}/triton_python_backend_stub" "$draft/$server/backends/python/"
  chmod +x "$draft/$server/bin/tritonserver" "$draft/$server/backends/python/triton_python_backend_stub"
  mv -T "$draft" "$home" 2>/dev/null || [ -d "$home" ] # another start may have got there first
  rm -rf "$draft"
fi

# Otherwise the back end silently takes the system's libpython.
LD_LIBRARY_PATH=$(python3 -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export LD_LIBRARY_PATH
# Named one by one, because Triton would take the hidden folder of jobs for a model.
models=()
for config in "$repository"/*/config.pbtxt; do
  [ ! -f "$config" ] || models+=("--load-model=$(basename "$(dirname "$config")")")
done
exec "$home/$server/bin/tritonserver" --model-repository="$repository" \
  --backend-directory="$home/$server/backends" --exit-on-error=false --strict-readiness=false \
  --model-control-mode=explicit "${models[@]}" \
  --allow-http=false --allow-metrics=false --grpc-address=127.0.0.1 --grpc-port="$port" "${@:3}"
