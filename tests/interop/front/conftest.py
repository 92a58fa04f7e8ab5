"""Masters with saltgate in front of them."""

import contextlib

import pytest

from support.site import Site


@pytest.fixture
def make_site(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(
            Site(tmp_path_factory.mktemp("site"), *args, **settings)
        )
