"""Tells, before a test runs, whether it uses a PostgreSQL server, and whether it is a further case."""

import inspect
from collections.abc import Iterator

import pytest

from .matrix import TARGETS

FIXTURES = {"postgres_server", "own_server"}


def uses_postgres(test: pytest.Function) -> bool:
    """It does if it takes a server's fixture, or has the kind "postgres" as a parameter or in its code.

    Its code includes the fixtures that it takes from its own file.
    `new_database` fails a test that gets a PostgreSQL database in any other way and has no mark.
    """
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    # Decorators are left out, since they list the parameters of the test's other cases too.
    body = inspect.getsource(test.function).partition(f"def {test.originalname}(")[2]
    fixtures = [vars(test.module).get(name) for name in test.fixturenames]
    code = [body, *(inspect.getsource(fixture) for fixture in fixtures if hasattr(fixture, "__wrapped__"))]
    return (
        not FIXTURES.isdisjoint(test.fixturenames)
        or any(isinstance(value, str) and value == "postgres" for value in parameters)
        or any('"postgres"' in text for text in code)
    )


def further_cases(tests: list[pytest.Function]) -> Iterator[pytest.Function]:
    """Of an end-to-end test's cases, all but the first for each combination of databases.

    The first checks those connectors' SQL.
    """
    seen = set()
    for test in tests:
        parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
        kinds = tuple(value for value in parameters if isinstance(value, str) and value in TARGETS)
        case = test.path, test.originalname, kinds
        if case in seen and test.path.parent.name == "e2e":
            yield test
        seen.add(case)
