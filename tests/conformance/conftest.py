"""Servers that only the conformance tests start. Each ends before the server that it was made from."""

import contextlib

import pytest

from harness.pgbouncer import PgBouncer
from harness.standby import Standby
from harness.upgrade import UpgradedServer


def starter(kind):
    with contextlib.ExitStack() as ends:

        def start(*arguments, **settings):
            server = kind(*arguments, **settings)
            ends.callback(server.stop)
            # pytest shows it if the test fails.
            ends.callback(lambda: print(f"--- {kind.__name__}\n{server.log[-3000:]}"))
            return server

        yield start


@pytest.fixture
def start_standby(own_server):
    yield from starter(Standby)


@pytest.fixture
def start_upgraded(own_server):
    yield from starter(UpgradedServer)


@pytest.fixture
def start_pgbouncer(postgres_server):
    yield from starter(PgBouncer)
