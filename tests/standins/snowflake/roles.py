"""What a role may see and do.

An object on which a role has no privilege is missing for it. Roles inherit only from PUBLIC, and have no secondary
roles beside them. The administrator is above all of them, and owns what no other role does.
"""

from __future__ import annotations

from dataclasses import dataclass

from .account import ADMINISTRATOR, OWNERSHIP, Account, Name
from .errors import Refusal, insufficient_privileges, missing

ACCOUNT: tuple[str, Name] = ("ACCOUNT", ())


def containers(name: Name) -> list[tuple[str, Name]]:
    """The database and the schema that hold an object, as far as it has them."""
    return [(kind, name[:length]) for length, kind in ((1, "DATABASE"), (2, "SCHEMA")) if length < len(name)]


@dataclass(frozen=True)
class Role:
    account: Account
    name: str = ADMINISTRATOR

    @property
    def is_administrator(self) -> bool:
        return self.name == ADMINISTRATOR

    def privileges(self, kind: str, name: Name) -> set[str]:
        if self.is_administrator:
            return {OWNERSHIP}
        # DDL holds the lock until its new object has an owner.
        with self.account.lock:
            grants = self.account.grants_on(kind, name) or set()
            return {privilege for privilege, role in grants if role in (self.name, "PUBLIC")}

    def has(self, privilege: str, kind: str, name: Name) -> bool:
        return bool(self.privileges(kind, name) & {privilege, OWNERSHIP})

    def sees(self, kind: str, name: Name) -> bool:
        return all(self.privileges(*each) for each in [*containers(name), (kind, name)])

    def require_visible(self, kind: str, name: Name) -> None:
        for each_kind, each_name in [*containers(name), (kind, name)]:
            if not self.privileges(each_kind, each_name):
                raise missing(each_kind.capitalize(), each_name)

    def require(self, privilege: str, kind: str, name: Name) -> None:
        self.require_visible(kind, name)
        if not self.has(privilege, kind, name):
            raise insufficient_privileges(kind, name)

    def require_to_create(self, kind: str, name: Name) -> None:
        if within := containers(name):
            self.require(f"CREATE {kind}", *within[-1])
        elif not self.has(f"CREATE {kind}", *ACCOUNT):
            raise insufficient_privileges("ACCOUNT", ("SANDBOX",))

    def require_warehouse(self, warehouse: str) -> None:
        if not self.has("USAGE", "WAREHOUSE", (warehouse,)):
            raise Refusal("000606", "No active warehouse selected in the current session.", "57P03")

    def require_to_run_tasks(self, warehouse: str) -> None:
        if not self.has("EXECUTE TASK", *ACCOUNT):
            raise Refusal(
                "091089", "Cannot execute task, EXECUTE TASK privilege must be granted to owner role", "23001"
            )
        self.require_warehouse(warehouse)
