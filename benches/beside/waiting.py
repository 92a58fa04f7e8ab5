"""Requests that have to wait: behind a slow pillar, for room, or for their turn."""

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from beside.crowds import WITH, WITHOUT
from beside.rig import Rig
from harness.figures import MEGABYTE, Bound, Figure
from harness.wire import Connection, run_bounded, sign_in_request

RETURNS, PILLAR_SECONDS = 60, 20
# A minion waits this long for its return to be acknowledged.
RETURN_SECONDS = 5
LARGE_RETURNS, LARGE_BYTES, HUGE_BYTES = 24, 50 * MEGABYTE, 140 * MEGABYTE
LARGE_SECONDS = 180
PATIENT_MINIONS, AUTH_TIMEOUT = 2_000, 60


def slow_pillar(rig: Rig) -> Iterator[Figure]:
    """60 job returns at once, while a pillar holds one worker for 20 s."""
    site, delay = rig.site(), rig.scaled(PILLAR_SECONDS, least=RETURN_SECONDS + 2)
    target: tuple[Bound, float] | None = None
    for label, way in ((WITHOUT, site.direct), (WITH, site.through)):
        seconds = way.caller.ask("returns", way.minion, RETURNS, 1, RETURN_SECONDS, delay).result
        yield Figure(f"{label}: acknowledged in {RETURN_SECONDS} s", len(seconds), "", target)
        yield Figure(
            f"{label}: their median", 1000 * statistics.median(seconds or [math.nan]), "ms"
        )
        # A real minion's own request can shift the workers' turns by one.
        target = ("at least", len(seconds) - 1)


def large_returns(rig: Rig) -> Iterator[Figure]:
    """24 job returns of 50 MB at once, and then one of 140 MB."""
    site = rig.site()
    for name, count, size in (("burst", LARGE_RETURNS, LARGE_BYTES), ("one", 1, HUGE_BYTES)):
        target: tuple[Bound, float] | None = None
        for label, way in ((WITHOUT, site.direct), (WITH, site.through)):
            answer = way.caller.ask(
                "returns", way.minion, count, rig.scaled(size), LARGE_SECONDS, 0
            )
            yield Figure(f"{name}, {label}: acknowledged", len(answer.result), "", target)
            yield Figure(f"{name}, {label}: in", max(answer.result, default=math.nan), "s")
            target = ("at least", len(answer.result))
    yield Figure("saltgate's memory at the peak", peak_bytes(site.master.gate.pid) / MEGABYTE, "MB")


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


async def sign_in_once(port: int, requests: list[bytes]) -> list[float]:
    """The seconds after which each was answered. None is sent again."""
    started, seconds = time.monotonic(), []

    async def ask(request: bytes) -> None:
        with Connection("zeromq") as connection, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(AUTH_TIMEOUT):
                await connection.open(port)
                await connection.exchange(request)
                seconds.append(time.monotonic() - started)

    await asyncio.gather(*map(ask, requests))
    return seconds


def patient(rig: Rig) -> Iterator[Figure]:
    """2,000 new minions with auth_timeout: 60 sign in at once, and saltgate is in pass mode."""
    site, minions = rig.site(mode="pass"), rig.scaled(PATIENT_MINIONS)
    key = (site.master.folder / "pki/minions" / site.direct.minion).read_text()
    for label, way in ((WITH, site.through), (WITHOUT, site.direct)):
        requests = [sign_in_request(f"{way.minion}-{number}", key) for number in range(minions)]
        seconds = run_bounded(sign_in_once(way.server.port, requests), AUTH_TIMEOUT)
        everyone: tuple[Bound, float] | None = ("exactly", minions) if label == WITH else None
        yield Figure(f"{label}: sign-ins answered", len(seconds), "", everyone)
        yield Figure(f"{label}: in", max(seconds, default=math.nan), "s")
