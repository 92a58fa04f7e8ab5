# For packaging/build-rpm, which stages the files. The scripts do what those in deb/ do.
# They use no systemd macros, which Debian's rpmbuild lacks.

# The files are ready, and must not be stripped or compressed again.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# SHA-256, since a host in FIPS mode refuses MD5.
%global _binary_filedigest_algorithm 8

Name: saltgate
Version: %{saltgate_version}
Release: %{saltgate_release}
Summary: Fast sign-in server for Salt minions
License: Apache-2.0
Requires: nftables
Requires(pre): shadow-utils
Suggests: ca-certificates

%description
saltgate speaks Salt's own protocol to unmodified minions, and stays flat when
thousands sign in at once. It stands in front of a salt-master, or serves alone
with its keys in files or in PostgreSQL.

The package also holds loadgen, which simulates a fleet.

%install
mkdir -p "%{buildroot}"
cp -a "%{saltgate_files}/." "%{buildroot}"

%pre
# The state folder is left to the service or to salt-setup, since its owner depends on the role.
# It and its user outlive the package: a lost master key locks a whole fleet out.
getent group saltgate >/dev/null || groupadd --system saltgate
getent passwd saltgate >/dev/null ||
    useradd --system --gid saltgate --home-dir /var/lib/saltgate --no-create-home \
        --shell /sbin/nologin saltgate

%post
# Starts nothing: a salt-master may have the port, and a first start makes a master key.
for older in /usr/local/bin/saltgate /etc/systemd/system/saltgate.service; do
    if [ -f "$older" ] && [ ! -L "$older" ]; then
        echo "saltgate: $older outranks this package's own; remove it" >&2
    fi
done
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    # The sockets stay open meanwhile.
    [ "$1" = 1 ] || systemctl try-restart \
        saltgate.service saltgate-alone.service saltgate-redirect.service || true
fi
[ "$1" != 1 ] || echo "saltgate is not started: see /usr/share/doc/saltgate/docs/installing.md"

%preun
[ "$1" = 0 ] || exit 0
units="saltgate-redirect.service saltgate.socket saltgate.service
    saltgate-alone.socket saltgate-alone.service"
systemctl --quiet --no-reload disable $units || true
if [ -d /run/systemd/system ]; then
    systemctl stop $units || true
    # A port that the redirect held closed could not be opened without the program.
    [ ! -f /etc/salt/saltgate/setup.json ] ||
        /usr/bin/saltgate redirect --salt-config /etc/salt --remove || true
fi

%postun
[ "$1" = 0 ] || exit 0
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true
[ ! -d /var/lib/saltgate ] || echo "/var/lib/saltgate is kept, since it may hold a master key."

%files
%defattr(-,root,root,-)
%dir /etc/saltgate
%config(noreplace) /etc/saltgate/saltgate.toml
/usr/bin/*
/usr/lib/systemd/system/*
/usr/lib/systemd/system-preset/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%doc /usr/share/doc/saltgate
%license /usr/share/licenses/saltgate
