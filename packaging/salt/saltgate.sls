# Installs saltgate on a salt-master's host, and sets it up in front of that master.
# It restarts the master whenever salt-setup changes something. See docs/installing.md.
#
# Pillar, all optional:
#
#   saltgate:
#     package: salt://saltgate.rpm   # a .deb or .rpm file; otherwise from your repositories
#     mode: answer                   # shadow (the default), pass or answer
#     settings: |                    # the rest of saltgate.toml
#       metrics_listen = "127.0.0.1:9506"

{% set options = salt["pillar.get"]("saltgate", {}) %}
{% set settings = '# Managed by Salt.\nsalt_config = "/etc/salt"\nmode = "%s"\n%s' % (
    options.get("mode", "shadow"), options.get("settings", "")) %}
{% set set_up = "/usr/bin/saltgate salt-setup --salt-config /etc/salt" %}

# A package manager does not install what a lone package file depends on.
saltgate-nftables:
  pkg.installed:
    - name: nftables

saltgate-package:
  pkg.installed:
{%- if options.get("package") %}
    - sources:
        - saltgate: {{ options["package"] | tojson }}
{%- else %}
    - name: saltgate
{%- endif %}
    - require:
        - pkg: saltgate-nftables

saltgate-settings:
  file.managed:
    - name: /etc/saltgate/saltgate.toml
    - contents: {{ settings | yaml_dquote }}
    - mode: "0644"
    - check_cmd: /usr/bin/saltgate config check
    # The check looks for files that the settings name in the same folder.
    - tmp_dir: /etc/saltgate
    - require:
        - pkg: saltgate-package

saltgate-setup:
  cmd.run:
    - name: {{ set_up }} --yes
    - unless: {{ set_up }} --dry-run | grep '^Nothing to change'
    - require:
        - file: saltgate-settings

# The master loads saltgate's engine only when it starts.
saltgate-master:
  service.running:
    - name: salt-master
    - watch:
        - cmd: saltgate-setup

# A restart, since a reload leaves some settings out. Minions use the master meanwhile.
saltgate-service:
  service.running:
    - name: saltgate
    - enable: true
    - require:
        - service: saltgate-master
    - watch:
        - file: saltgate-settings

saltgate-redirect:
  service.running:
    - enable: true
    - require:
        - service: saltgate-service
