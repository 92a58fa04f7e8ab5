# What build-deb and build-rpm share: their options, and the files that a package holds.
# shellcheck shell=bash
umask 022

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

repository=$(cd "$(dirname "$0")/.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$repository/target}")

# read_options DEFAULT_OUTPUT ARGUMENT...
read_options() {
    binaries='' output=$1 revision=1 compression=xz
    shift
    while [ $# -gt 0 ]; do
        case $1 in
        -h | --help) exec sed -n '2,/^set /s/^# \?//p' "$0" ;;
        --binaries | --output | --revision | --compression) [ -n "${2:-}" ] || die "$1 needs a value" ;;&
        --binaries) binaries=$(realpath -m "$2") ;;
        --output) output=$(realpath -m "$2") ;;
        --revision) revision=$2 ;;
        --compression) compression=$2 ;;
        *) die "unknown argument $1; see --help" ;;
        esac
        shift 2
    done
    [[ $revision =~ ^[0-9][0-9A-Za-z.+~]*$ ]] || die "a revision is like 2 or 1~site3, not $revision"
    [[ $compression =~ ^(xz|zstd|gzip|none)$ ]] || die "unknown compression $compression; see --help"
    local name
    for name in saltgate loadgen; do
        [ -z "$binaries" ] || [ -x "$binaries/$name" ] ||
            die "$binaries has no $name; run cargo build --workspace"
    done
}

# Enter the repository, and make the folder $work, which goes when the script ends.
start_work() {
    cd "$repository"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
}

put() {
    install -D -m 644 "$1" "$root/$2"
}

add_program() {
    install -D "$binaries/$1" "$root/usr/bin/$1"
    # The symbol table stays, so that a panic's backtrace has names.
    strip --strip-debug "$root/usr/bin/$1"

    local made=$work/$1
    mkdir "$made"
    # Binaries from before this variable see only the flag, and so do no work.
    SALTGATE_INTERNAL_MANUALS=$made "$binaries/$1" --version >&2
    [ -f "$made/$1.1" ] || die "$binaries/$1 is not built from this source"
    gzip -9n "$made"/*.1
    install -D -m 644 -t "$root/usr/share/man/man1" "$made"/*.1.gz
    put "$made/$1.bash" "usr/share/bash-completion/completions/$1"
    put "$made/_$1" "$zsh_folder/_$1"
    put "$made/$1.fish" "usr/share/fish/vendor_completions.d/$1.fish"
}

add_units() {
    local name
    for name in saltgate saltgate-alone saltgate-redirect; do
        # systemd would find an older saltgate in /usr/local first.
        sed -s -e 's|^ExecStart=|&/usr/bin/|' -e '$G' "config/$name.service" config/sandbox.conf |
            put /dev/stdin "usr/lib/systemd/system/$name.service"
    done
    for name in saltgate saltgate-alone; do
        put config/saltgate.socket "usr/lib/systemd/system/$name.socket"
    done
    # Or an image's first boot would enable them all.
    put /dev/stdin usr/lib/systemd/system-preset/60-saltgate.preset <<<'disable saltgate*'
}

add_documents() {
    local file
    for file in *.md docs/*.{md,svg,txt} config/*.{toml,yml,json,cfg,conf} packaging/salt/*.sls; do
        put "$file" "usr/share/doc/saltgate/$file"
    done
    packaging/copyright "/$licence" | put /dev/stdin usr/share/doc/saltgate/copyright
}

# Fill $root from $binaries, and set $version. $zsh_folder and $licence are the system's paths.
stage() {
    add_program saltgate
    add_program loadgen
    add_units
    add_documents
    put config/saltgate.toml etc/saltgate/saltgate.toml

    version=$("$binaries/saltgate" -V)
    # A tilde sorts a pre-release before its release.
    version=$(tr - '~' <<<"${version#saltgate }")
}
