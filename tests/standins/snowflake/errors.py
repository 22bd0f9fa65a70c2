class Refusal(Exception):
    """An error that Snowflake reports in a reply with HTTP status 200."""

    def __init__(self, code: str, message: str, state: str = "42000") -> None:
        super().__init__(message)
        self.code, self.message, self.state = code, message, state


class HttpStatus(Exception):
    """Raised by a test's hook to answer with this status, or with 0 to cut the connection."""

    def __init__(self, status: int, body: bytes = b"", location: str | None = None) -> None:
        self.status, self.body, self.location = status, body, location


def missing(kind: str, name: tuple[str, ...]) -> Refusal:
    return Refusal(
        "002003", f"SQL compilation error:\n{kind} '{'.'.join(name)}' does not exist or not authorized.", "42S02"
    )


def insufficient_privileges(kind: str, name: tuple[str, ...]) -> Refusal:
    problem = f"Insufficient privileges to operate on {kind.lower()} '{name[-1]}'."
    return Refusal("003001", f"SQL access control error:\n{problem}", "42501")
