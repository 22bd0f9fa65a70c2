"""Statements on databases, schemas, types, logins and backups."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from ..convert import convert, load
from ..errors import SqlError, not_modelled
from ..syntax.tokens import Node, Tokens
from .catalog import PartitionFunction, PartitionScheme, Sequence, User
from .queries import Compiler

if TYPE_CHECKING:
    from .session import Session


class Administration:
    def __init__(self, session: Session) -> None:
        self.session, self.server, self.database = session, session.server, session.database

    def _as_admin(self) -> None:
        if not self.session.is_admin:
            raise SqlError(15247, "User does not have permission to perform this action.")

    def create_database(self, node: Node) -> None:
        self._as_admin()
        if node.name.lower() in self.server.databases:
            raise SqlError(1801, f"Database '{node.name}' already exists. Choose a different database name.")
        self.server.create_database(node.name, node.collation)

    def alter_database(self, node: Node) -> None:
        database = self.server.database(node.name) if node.name else self.database
        self.session.require(database, "ALTER", error=5011)
        if node.option == "ALLOW_SNAPSHOT_ISOLATION":
            database.allows_snapshots = node.value == "ON"
        elif node.option == "DELAYED_DURABILITY":
            database.has_delayed_durability = node.value != "DISABLED"
        elif node.option == "ACCELERATED_DATABASE_RECOVERY":
            database.has_accelerated_recovery = node.value == "ON"
        elif node.option not in ("OFFLINE", "ONLINE", "SINGLE_USER", "MULTI_USER", "RECOVERY"):
            raise not_modelled(f"database option {node.option}")
        if node.force:
            self.server.disconnect(database, self.session)

    def drop_database(self, node: Node) -> None:
        self._as_admin()
        for (name,) in node.names:
            if name.lower() in self.server.databases or not node.if_exists:
                database = self.server.database(name)
                if any(session.database is database for session in self.server.sessions):
                    raise SqlError(3702, f'Cannot drop database "{name}" because it is currently in use.')
                for table in self.server.databases.pop(name.lower()).tables.values():
                    self.server.store.drop(table)

    def create_schema(self, node: Node) -> None:
        self.session.require(self.database, "CREATE SCHEMA", error=262)
        schemas, key = self.database.schemas, node.name.lower()
        if key in schemas:
            raise SqlError(2714, f"There is already an object named '{node.name}' in the database.")
        schemas[key] = (next(self.server.store.ids), node.name)
        self.session.current.steps.append((lambda: schemas.pop(key), None))
        # It is the creator's unless AUTHORIZATION names another, and its owner has CONTROL of all that is in it.
        for user in self.database.users.values():
            user.grants.discard(("CONTROL", key))
        if owner := self.database.users.get((node.owner or self.session.login).lower()):
            owner.grants.add(("CONTROL", key))

    def drop_schema(self, node: Node) -> None:
        key = node.names[0][0].lower()
        self.session.require(self.database, "ALTER", key)
        if any(schema == key for schema, _ in self.database.names):
            raise SqlError(3729, f"Cannot drop schema '{key}' because it is being referenced by an object.")
        if self.database.schemas.pop(key, None) is None and not node.if_exists:
            raise SqlError(15151, f"Cannot drop the schema '{key}', because it does not exist.")

    def transfer(self, node: Node) -> None:
        table = self.session.table(node.table)
        if node.schema.lower() not in self.database.schemas or self.database.find(node.schema, table.name):
            raise SqlError(15530, f"The object with name '{table.name}' already exists, or the schema does not.")
        self.session.modify(table, "ALTER", "exclusive")
        self.server.move(table, self.database.schemas[node.schema.lower()][1], table.name, self.session.current)

    def reseed(self, node: Node) -> None:
        table = self.session.table(Tokens(self.session.evaluate(node.table).constant).dotted())
        self.session.modify(table, "ALTER", "exclusive")
        column = next(column for column in table.columns if column.identity)
        rows = self.server.store.select(
            f"SELECT {column.slot} FROM t{table.id} WHERE died IS NULL", self.session.current
        )
        used = [int(load(value, column.type)) for (value,) in rows]
        used += [table.last_identity] if table.last_identity else []
        table.last_identity = max(used, default=None) if node.value is None else node.value

    def kill(self, node: Node) -> None:
        self._as_admin()
        for session in [session for session in self.server.sessions if session.id == node.session]:
            session.close()
            session.hang_up()

    def create_type(self, node: Node) -> None:
        base = Compiler(self.session).declared(node.base)
        self.database.aliases[node.name[-1].lower()] = replace(base, alias_id=next(self.server.store.ids))

    def create_sequence(self, node: Node) -> None:
        schema, name = ["dbo", *node.name][-2:]
        self.session.require(self.database, "ALTER", schema)
        self.database.sequences[schema.lower(), name.lower()] = Sequence(schema, name, node.start, node.increment)

    def restart_sequence(self, node: Node) -> None:
        sequence = self.database.sequence(node.name)
        self.session.require(self.database, "ALTER", sequence.schema)
        sequence.current, sequence.is_used = node.start, False

    def create_partition_function(self, node: Node) -> None:
        kind = Compiler(self.session).declared(node.type)
        bounds = [convert(value.constant, value.type, kind) for value in map(self.session.evaluate, node.bounds)]
        self.database.partition_functions[node.name.lower()] = PartitionFunction(
            next(self.server.store.ids),
            node.name,
            kind,
            node.side == "RIGHT",
            sorted(bounds),
            self.server.next_modification(),
        )

    def create_partition_scheme(self, node: Node) -> None:
        function = self.database.partition_functions[node.function.lower()]
        self.database.partition_schemes[node.name.lower()] = PartitionScheme(next(self.server.store.ids), function)

    def split_partition(self, node: Node) -> None:
        function, value = self.database.partition_functions[node.name.lower()], self.session.evaluate(node.bound)
        tables = [t for t in self.database.tables.values() if t.partitioning and t.partitioning[0].function is function]
        for table in tables:
            self.session.modify(table, "ALTER", "exclusive")
        bound = convert(value.constant, value.type, function.type)
        for table in tables:
            table.partition_ids.insert(function.number(bound), next(self.server.store.ids))
        function.bounds, function.modified = sorted([*function.bounds, bound]), self.server.next_modification()

    def create_login(self, node: Node) -> None:
        self._as_admin()
        self.server.passwords[node.name.lower()] = self.session.evaluate(node.password).constant

    alter_login = create_login

    def drop_login(self, node: Node) -> None:
        self._as_admin()
        self.server.passwords.pop(node.names[0][0].lower(), None)

    def create_user(self, node: Node) -> None:
        self.session.require(self.database, "CONTROL", error=15247)
        self.database.users[node.login.lower()] = User()

    def _user(self, name: str) -> User:
        self.session.require(self.database, "CONTROL", error=15151)
        if name.lower() not in self.database.users:
            raise SqlError(
                15151, f"Cannot find the user '{name}', because it does not exist or you do not have permission."
            )
        return self.database.users[name.lower()]

    def add_member(self, node: Node) -> None:
        self._user(node.user).roles.add(node.role.lower())

    def grant(self, node: Node) -> None:
        user = self._user(node.user)
        is_schema, name = node.on or (True, [""])
        is_job_table = self.database.name == "msdb" and name[-1] == "cdc_jobs"
        on = name[-1].lower() if is_schema or is_job_table else self.session.table(name).id
        rights = {(right, on) for right in node.rights}
        user.grants = user.grants | rights if node.granted else user.grants - rights

    def backup(self, node: Node) -> None:
        self._as_admin()
        database, sqlite = copy.deepcopy(self.server.database(node.name)), self.server.store.sqlite
        tables = {}
        for id in database.tables:
            schema = [sql for (sql,) in sqlite.execute("SELECT sql FROM sqlite_master WHERE tbl_name = ?", [f"t{id}"])]
            tables[id] = (
                schema,
                sqlite.execute(f"SELECT * FROM t{id} WHERE born >= 0 AND coalesce(died, -1) < 0").fetchall(),
            )
        self.server.backups[self.session.evaluate(node.file).constant] = database, tables

    def restore(self, node: Node) -> None:
        """Positions go back and are used again. Only the recovery fork tells."""
        self._as_admin()
        database, tables = copy.deepcopy(self.server.backups[self.session.evaluate(node.file).constant])
        self.drop_database(Node(names=[[node.name]], if_exists=True))
        for id, (schema, rows) in tables.items():
            for sql in schema:
                self.server.store.sqlite.execute(sql)
            for row in rows:
                self.server.store.sqlite.execute(
                    f"INSERT INTO t{id} VALUES (?, ?, NULL{', ?' * len(row[3:])})", row[:2] + row[3:]
                )
        database.start_fork()
        self.server.databases[node.name.lower()] = database
