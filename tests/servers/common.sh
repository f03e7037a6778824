# What the install scripts share.
tools=${HANG_EXPORTER_TOOLS:-$HOME/.cache/hang-exporter-dev}
mkdir -p "$tools/bin"
PATH=$PATH:/usr/sbin:/sbin:$tools/go/bin

apt_install() {
  if ! command -v apt-get >/dev/null; then
    echo "Install these with your package manager, then try again: $*" >&2
    exit 1
  fi
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "$@"
}

need_go() {
  if ! command -v go >/dev/null; then
    if command -v micromamba >/dev/null; then
      micromamba create -qy -p "$tools/go" -c conda-forge go-nocgo
    else
      apt_install golang-go # from 1.21 on, it fetches the toolchain that go.mod names
    fi
  fi
}
