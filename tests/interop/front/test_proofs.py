"""Real minions join by the generated files, with the settings that the manual gives."""

import re
import shutil
import sys

import pytest

from support.certificates import Authority
from support.enrolment import apply_user_data
from support.issuer import Issuer, key_set, token
from support.minion import TOLD_TO_WAIT
from support.process import REPOSITORY
from support.releases import RELEASES, slow_unless
from support.site import edit_settings

AWS = "https://sts.amazonaws.com/"
POD = {
    "namespace": "prod",
    "serviceaccount": {"name": "salt-minion"},
    "pod": {"name": "web1", "uid": "5f0c"},
}
# Each provider's claims, as its documentation shows them, and the id that follows from them.
PROVIDERS = {
    "gcp": (
        {
            "google": {
                "compute_engine": {
                    "project_id": "my-project",
                    "zone": "europe-west1-b",
                    "instance_name": "web1",
                    "instance_id": "152986662232938449",
                }
            }
        },
        "web1.europe-west1-b.c.my-project.internal",
    ),
    "aws": (
        {
            "sub": "arn:aws:iam::123456789012:role/salt-minion",
            AWS: {"ec2_source_instance_arn": "arn:aws:ec2:eu-west-1:123456789012:instance/i-0ab"},
        },
        "i-0ab",
    ),
    "kubernetes": ({"kubernetes.io": POD}, "web1.pods"),
    "github": (
        {"repository_id": "74", "ref": "refs/heads/main", "run_id": "9", "run_attempt": "1"},
        "ci-9-1",
    ),
}
AWS_COMMAND = """#!{python}
import json, sys, urllib.request
assert sys.argv[1:4] == ["sts", "get-web-identity-token", "--audience"]
opener = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
token = opener.open("http://{address}/?audience=" + sys.argv[4]).read().decode()
print(json.dumps({{"WebIdentityToken": token}}))
"""


def documented(name):
    page = (REPOSITORY / "docs/joins.md").read_text()
    return re.search(rf'\[\[join\]\]\nname = "{name}"\n[^`]*', page)[0]


def provide(site, name, monkeypatch):
    """Starts the mock, and leads saltgate and the minion to it and nowhere else."""
    table, (claims, minion_id) = documented(name), PROVIDERS[name]
    authority = Authority(site.root, "mock-ca")
    tls = authority.issue("mock") if name == "kubernetes" else None
    claims = claims | {"iss": re.search(r'issuer = "(.*)"', table)[1]}
    issuer = site.own(Issuer(claims, tls))
    table = re.sub(r"jwks_\w+ = .*\n", "", table)
    if tls:
        table += f'jwks_url = "https://{issuer.address}/keys"\nca_certs = "{authority.path}"\n'
    else:
        (site.root / "keys.json").write_text(key_set())
        table += 'jwks_file = "keys.json"\n'
    site.front.config.write_text(table)
    tools = site.root / "tools"
    tools.mkdir()
    (tools / "aws").write_text(AWS_COMMAND.format(python=sys.executable, address=issuer.address))
    (tools / "aws").chmod(0o755)
    (tools / "token").write_text(token({"kubernetes.io": POD}))
    shutil.copy(authority.path, tools / "ca.crt")
    monkeypatch.setenv("PATH", str(tools), prepend=":")
    for variable, value in {
        "GCE_METADATA_HOST": issuer.address,
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(issuer.server_port),
        "ACTIONS_ID_TOKEN_REQUEST_URL": f"http://{issuer.address}/github?api-version=2.0",
        "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "runner",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(variable, value)
    return issuer, minion_id


def minion_config(site, name, *flags):
    where = ("--config", site.front.config, "--master", f"{site.front.host}:{site.front.port}")
    return site.front.command("join minion-config", name, *where, *flags).stdout


def joining(site, name, minion_id, release):
    # A folder that is named after the id would be too deep for Salt's Unix sockets.
    minion, printed = site.minion("m", release), minion_config(site, name)
    minion.id = minion_id
    edit_settings(minion.root / "minion", id=minion_id)
    account = "/var/run/secrets/kubernetes.io/serviceaccount"
    apply_user_data(minion, printed.replace(account, str(site.root / "tools")))
    return minion.start()


@pytest.mark.parametrize(
    ("name", "release"),
    [
        pytest.param(name, release, marks=slow_unless(name == "kubernetes"))
        for name, release in zip(PROVIDERS, [*RELEASES, "3008.7"], strict=True)
    ],
)
def test_a_machine_joins_on_its_providers_word(make_site, monkeypatch, name, release):
    site = make_site(release)
    _, minion_id = provide(site, name, monkeypatch)
    minion = joining(site.start(), name, minion_id, release)
    site.reach(minion)
    assert TOLD_TO_WAIT not in minion.log()
    assert "by=join" in site.front.command("audit", minion_id).stdout
    site.assert_saltgate_answered()


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_proof_that_has_expired_is_renewed(make_site, monkeypatch, release):
    site = make_site(release)
    issuer, minion_id = provide(site, "gcp", monkeypatch)
    issuer.life = -10
    minion = joining(site.start(), "gcp", minion_id, release)
    minion.wait_for_log(TOLD_TO_WAIT)
    assert "the proof has expired" in site.front.command("why", minion_id).stdout
    issuer.life = 600
    site.reach(minion)
    assert len(set(issuer.audiences)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_machine_joins_with_its_certificate_by_plain_files(make_site, release):
    site = make_site(release)
    authority = Authority(site.root, "puppet")
    own = authority.issue("web1")
    site.front.config.write_text(f'[[join]]\nname="pki"\nkind="x509"\nca_certs="{authority.path}"')
    minion = site.start().minion()
    flags = ("--certificate", own["certfile"], "--certificate-key", own["keyfile"])
    minion_config(site, "pki", "--files", minion.root, "--minion-etc", minion.root, *flags)
    site.reach(minion.start())
    assert TOLD_TO_WAIT not in minion.log()
