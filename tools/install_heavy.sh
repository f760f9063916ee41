#!/bin/sh
# Installs what the heavy tests need from Debian, if it is missing.
set -eu

missing=""
has() { command -v "$1" >/dev/null; }
has initdb || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
has chromium || has chromium-browser || missing="$missing chromium"
has chromedriver || missing="$missing chromium-driver"
has curl || missing="$missing curl"
has jq || missing="$missing jq"
has ip || missing="$missing iproute2"
has strace || missing="$missing strace"
has tmux || missing="$missing tmux"
has npm || missing="$missing npm"
has node || missing="$missing nodejs"
[ -n "$missing" ] || exit 0

if ! has apt-get; then
    echo "the heavy tests need these on PATH:$missing" >&2
    exit 1
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
$as_root apt-get -qq update
$as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install $missing
