"""Which of Salt's test files run, and which of their tests may differ."""

INTEGRATION = "tests/pytests/integration"
SCENARIOS = "tests/pytests/scenarios"

FILES = [
    f"{INTEGRATION}/wheel/test_key.py",
    f"{INTEGRATION}/cli/test_salt_key.py",
    f"{INTEGRATION}/master/test_signed_returns.py",
    f"{INTEGRATION}/pillar/test_pillar_include.py",
    f"{INTEGRATION}/cli/test_salt_cp.py",
    f"{INTEGRATION}/modules/test_event.py",
    f"{INTEGRATION}/reactor/test_reactor.py",
    f"{SCENARIOS}/syndic/sync/test_syndic.py",
    f"{SCENARIOS}/multimaster/test_offline_master.py",
    f"{INTEGRATION}/master/test_clear_funcs.py",
    f"{INTEGRATION}/master/test_recv_file.py",
    f"{INTEGRATION}/master/test_peer.py",
    f"{INTEGRATION}/minion/test_reauth.py",
    f"{INTEGRATION}/minion/test_job_return.py",
    f"{INTEGRATION}/minion/test_return_retries.py",
    f"{INTEGRATION}/modules/test_pillar.py",
    "tests/integration/modules/test_cp.py",
    f"{INTEGRATION}/wheel/test_pillar_roots.py",
    f"{SCENARIOS}/failover/multimaster/test_failover_master.py",
    f"{SCENARIOS}/multimaster/test_multimaster.py",
    f"{SCENARIOS}/multimaster/modules/test_test.py",
    f"{SCENARIOS}/cluster/test_cluster.py",
    f"{SCENARIOS}/reauth/test_reauth.py",
    f"{SCENARIOS}/syndic/sync/test_event.py",
]

# With all of FILES, at least this many tests must pass on the plain master.
FEWEST_TESTS = 120

# Tests that pass on a plain master and not through saltgate, on purpose: pytest's id, and why.
DELIBERATE: dict[str, str] = {
    f"{INTEGRATION}/master/test_clear_funcs.py::test_pub_not_allowed": (
        "it waits for the master to log its refusal of the clear-text command _send_pub, "
        "but saltgate refuses that command first"
    ),
}
