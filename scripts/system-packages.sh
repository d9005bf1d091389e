#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that a step lacks, and says so. Usage: venv PYTHON | demo | test
set -euo pipefail

software_vulkan=(libvulkan1 mesa-vulkan-drivers)
for_tests=(
    gcc libc6-dev libdrm-dev libvulkan-dev libgl-dev libegl-dev libgles-dev vulkan-validationlayers
    libglx-mesa0 libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libgles2 libopengl0 xvfb trace-cmd nodejs
    chromium firefox-esr vulkan-tools glmark2-x11 glmark2-es2-x11 ffmpeg libxcb1-dev libpython3-dev libjemalloc2
)

has_gpu_driver() {
    [ -e /proc/driver/nvidia/version ] || compgen -G '/usr/share/vulkan/icd.d/*.json' >/dev/null
}

is_installed() {
    [ "$1" = nodejs ] && command -v node >/dev/null && return
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

# Ubuntu's browsers are snaps, with no packages of these names. Their tests then skip.
is_offered() {
    [[ $1 != chromium && $1 != firefox-esr ]] || ! grep -qiE '^ID(_LIKE)?=.*ubuntu' /etc/os-release
}

case $1 in
    venv) "$2" -c 'import ensurepip' 2>/dev/null && exit 0
          wanted=("$("$2" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')")
          reason="Python cannot make an environment" ;;
    demo) has_gpu_driver && exit 0
          wanted=("${software_vulkan[@]}") reason="No GPU driver was found, so Mesa's software driver will stand in" ;;
    test) wanted=("${software_vulkan[@]}" "${for_tests[@]}")
          reason="The tests use Mesa's software drivers, a compiler, programs to record, trace-cmd and browsers" ;;
esac

command -v apt-get >/dev/null || exit 0
missing=()
for package in "${wanted[@]}"; do
    if is_offered "$package" && ! is_installed "$package"; then
        missing+=("$package")
    fi
done
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
if [ "$(id -u)" != 0 ]; then
    if ! command -v sudo >/dev/null; then
        echo "$reason. Run this as root, and try again: apt-get install ${missing[*]}" >&2
        exit 1
    fi
    as_root=(sudo "${as_root[@]}")
fi
echo "$reason. Installing with apt-get: ${missing[*]}" >&2
# One source that is out of order, and has none of these, is no reason to stop.
"${as_root[@]}" apt-get -qq update || true
"${as_root[@]}" apt-get -qq install --yes --no-install-recommends "${missing[@]}" >/dev/null
