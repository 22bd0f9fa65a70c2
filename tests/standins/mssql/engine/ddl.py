"""CREATE, ALTER and DROP TABLE."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..convert import convert
from ..errors import SqlError, not_modelled
from ..syntax.tokens import Node
from ..types import SqlType
from . import writes
from .catalog import Check, Column, ForeignKey, Index, Table, Trigger
from .queries import Compiler
from .scope import Scope, row_scope

if TYPE_CHECKING:
    from .session import Session


def new_table(session: Session, name: list[str], columns: list[tuple[str, SqlType]]) -> Table:
    server, temporary = session.server, name[-1].startswith(("#", "@"))
    database, schema = (session.temporary, "dbo") if temporary else session.locate(name)
    if session.find_table(name):
        raise SqlError(2714, f"There is already an object named '{name[-1]}' in the database.")
    if not temporary:
        session.require(database, "CREATE TABLE", error=262)
        if schema.lower() not in database.schemas or not session.may(database, "ALTER", schema):
            raise SqlError(
                2760,
                f'The specified schema name "{schema}" either does not exist or you do not have permission to use it.',
            )
    table = server.new_table(database, database.schemas[schema.lower()][1], name[-1], columns)
    database.add(table)
    session.current.steps.append((lambda: server.drop_table(table), None))
    session.store.acquire(table.id, "exclusive", session.current)
    session.current.altered[table.id] = database
    session.made_temporary += [table] if temporary else []
    return table


def create_table(session: Session, node: Node) -> None:
    table = new_table(session, node.name, [])
    keyed = {name.lower() for e in node.elements if e.kind == "key" and e.primary for name in e.columns}
    columns = [element for element in node.elements if element.kind == "column"]
    if len(columns) > 1024:
        raise SqlError(1702, "CREATE TABLE failed because it exceeds the maximum of 1024 columns.")
    alteration = Alteration(session, table, keyed)
    for element in sorted(node.elements, key=lambda element: (element.kind != "column", element.kind == "foreign_key")):
        alteration.carry_out(element)
    if node.partitioning:
        scheme = table.database.partition_schemes[node.partitioning[0].lower()]
        table.partitioning = scheme, table.column(node.partitioning[1]).id
        table.partition_ids += [next(session.store.ids) for _ in scheme.function.bounds]


def alter_table(session: Session, node: Node) -> None:
    table = session.table(node.name)
    session.modify(table, "ALTER", "exclusive")
    before = dict(vars(table))
    session.current.steps.append((lambda: vars(table).update(before), None))
    alteration = Alteration(session, table, set())
    if alteration.tracked and not session.has_role("db_ddladmin"):
        raise SqlError(
            22914, "Only members of sysadmin, db_owner or db_ddladmin can do this when Change Data Capture is enabled."
        )
    for action in node.actions:
        alteration.carry_out(action)
    table.modified = session.server.next_modification()
    # No source says that the history has a switch.
    if table.database.cdc and node.actions[0].kind not in ("index", "trigger", "switch_rows"):
        table.database.cdc.log_ddl(session.current, table, node.text, alteration.retyped, table.modified)


def drop_table(session: Session, node: Node) -> None:
    for name in node.names:
        if table := session.find_table(name):
            _drop(session, table)
        elif not node.if_exists:
            raise SqlError(
                3701,
                f"Cannot drop the table '{name[-1]}', because it does not exist or you do not have permission.",
                11,
            )


def _drop(session: Session, table: Table) -> None:
    database = table.database
    session.modify(table, "ALTER", "exclusive")
    if any(child is not table for child, _ in database.references_to(table)):
        raise SqlError(
            3726, f"Could not drop object '{table.label}' because it is referenced by a FOREIGN KEY constraint."
        )

    def commit() -> None:
        session.store.drop(table)
        for instance in database.cdc.of(table) if database.cdc else []:
            instance.drop(session.server)

    database.remove(table)
    session.current.steps.append((lambda: database.add(table), commit))


class Alteration:
    def __init__(self, session: Session, table: Table, keyed: set[str]) -> None:
        self.session, self.store, self.table, self.keyed = session, session.store, table, keyed
        self.compiler = Compiler(session)
        self.retyped: Column | None = None
        self.tracked = bool(table.database.cdc and table.database.cdc.of(table))

    def carry_out(self, node: Node) -> None:
        getattr(self, f"_{node.kind}")(node)

    def _rows(self) -> list[Any]:
        slots = ", ".join(["id", *(column.slot for column in self.table.columns)])
        return self.store.select(f"SELECT {slots} FROM t{self.table.id} WHERE died IS NULL", self.session.current)

    def _type(self, node: Node) -> SqlType:
        if node.computed:
            return self.compiler.value(node.computed, row_scope(self.table, [None] * len(self.table.columns))).type
        collation = node.collation or self.table.database.collation
        is_default = collation.upper() == "DATABASE_DEFAULT"
        return self.compiler.declared(node.type).collated(self.session.database.collation if is_default else collation)

    def _ids(self, names: list[str]) -> list[int]:
        return [self.table.column(name).id for name in names]

    def _name(self, node: Node, prefix: str) -> str:
        return node.name or f"{prefix}__{self.table.name[:8]}__{next(self.store.ids):016X}"

    def _replace(self, old: Column, new: Column) -> None:
        self.table.columns = [new if column is old else column for column in self.table.columns]

    def _column(self, node: Node) -> None:
        table, kind = self.table, self._type(node)
        if table.find(node.name):
            raise SqlError(2705, f"Column name '{node.name}' in table '{table.name}' is specified more than once.")
        if node.column_set and self.tracked:
            raise SqlError(22854, "A column set cannot be added to a table that is enabled for Change Data Capture.")
        required = node.identity or node.name.lower() in self.keyed or kind.name == "timestamp"
        nullable = not required if node.nullable is None else node.nullable
        default = node.default and Node(**{**vars(node.default), "name": self._name(node.default, "DF")})
        table.last_column_id += 1
        slot, rows = self.store.add_slot(table), self._rows()
        column = Column(
            table.last_column_id,
            node.name,
            kind,
            slot,
            nullable,
            node.identity,
            node.computed,
            default,
            node.column_set,
            node.masked,
        )
        filler = node.computed or (default.value if default and (node.fill or not nullable) else None)
        if rows and not (nullable or filler or node.identity or kind.name == "timestamp"):
            raise SqlError(
                4901, f"Column '{node.name}' cannot be added to non-empty table '{table.name}' without a default."
            )

        def fill(row: Any) -> Any:
            if kind.name == "timestamp":
                return next(self.store.ids).to_bytes(8, "big")
            if node.identity or filler is None:
                return node.identity and writes.next_identity(table, column)
            compiler = Compiler(self.session)
            value = compiler.value(filler, row_scope(table, row) if node.computed else Scope())
            return convert(compiler.evaluate(value), value.type, kind)

        self.store.rewrite(table, "id", slot, {id: fill(row) for id, *row in rows}.get)
        table.columns = [*table.columns, column]

    def _default(self, node: Node) -> None:
        column = self.table.column(node.column)
        self._replace(column, replace(column, default=Node(**{**vars(node), "name": self._name(node, "DF")})))

    def _key(self, node: Node) -> None:
        if node.primary and (self.table.primary_key or any(self.table.column(name).nullable for name in node.columns)):
            raise SqlError(8111, f"Table '{self.table.name}' has a PRIMARY KEY already, or a key column allows NULL.")
        name = self._name(node, "PK" if node.primary else "UQ")
        id = 1 if node.primary else next(self.store.ids)
        self._add_index(Index(id, name, self._ids(node.columns), True, node.primary, True), node)

    def _columnstore(self, node: Node) -> None:
        if self.tracked:
            raise SqlError(
                35353, "A clustered columnstore index cannot be created on a table enabled for Change Data Capture."
            )
        self.table.indexes = [*self.table.indexes, Index(next(self.store.ids), node.name, [], columnstore=True)]

    def _index(self, node: Node) -> None:
        self._ids(node.included)
        self._add_index(
            Index(next(self.store.ids), node.name, self._ids(node.columns), node.unique, where=node.where), node
        )

    def _add_index(self, index: Index, node: Node) -> None:
        table, index = self.table, replace(index, descending=tuple(self._ids(node.descending)))
        if any(other.name.lower() == index.name.lower() for other in table.indexes):
            raise SqlError(1913, f"An index with name '{index.name}' already exists on table '{table.label}'.")
        if any(column.type.large for column in table.pick(index.columns)):
            raise SqlError(
                1919, f"A column in table '{table.name}' is of a type that is invalid for use as a key column."
            )
        self.store.index(table, table.pick(index.columns))
        table.indexes = [*table.indexes, index]
        if index.unique:
            writes.check_unique(self.session, table, index, None)

    def _foreign_key(self, node: Node) -> None:
        table, parent = self.table, self.session.table(node.parent)
        primary = parent.primary_key.columns if parent.primary_key else []
        ids = [parent.column(name).id for name in node.parent_columns] if node.parent_columns else primary
        if not any(index.unique and set(index.columns) == set(ids) for index in parent.indexes):
            raise SqlError(1776, f"There are no primary or candidate keys in the referenced table '{parent.name}'.")
        key = ForeignKey(
            next(self.store.ids), self._name(node, "FK"), self._ids(node.columns), parent.id, ids, node.rules
        )
        self.store.index(table, table.pick(key.columns))
        table.foreign_keys = [*table.foreign_keys, self._validated(key, node.trusted)]

    def _check(self, node: Node) -> None:
        check = Check(next(self.store.ids), self._name(node, "CK"), node.condition)
        self.table.checks = [*self.table.checks, self._validated(check, node.trusted)]

    def _validated(self, constraint: Any, validate: bool) -> Any:
        if validate and isinstance(constraint, ForeignKey):
            writes.check_parents(self.session, self.table, constraint, None, "ALTER TABLE")
        elif validate:
            for _, *row in self._rows():
                writes.enforce(self.session, self.table, constraint, row, "ALTER TABLE")
        return replace(constraint, trusted=validate)

    def _switch_constraints(self, node: Node) -> None:
        def switch(constraint: Any) -> Any:
            if node.names is not None and constraint.name not in node.names:
                return constraint
            return replace(self._validated(constraint, node.enable and node.validate), enabled=node.enable)

        self.table.foreign_keys = list(map(switch, self.table.foreign_keys))
        self.table.checks = list(map(switch, self.table.checks))

    def _trigger(self, node: Node) -> None:
        if any(statement.kind not in ("insert", "update", "delete") for statement in node.body):
            raise not_modelled("a trigger that does more than INSERT, UPDATE and DELETE")
        self.table.triggers = [*self.table.triggers, Trigger(node.name, node.verbs, node.body)]

    def _filter(self, _: Node) -> None:
        self.table.filtered = True

    def _switch_trigger(self, node: Node) -> None:
        triggers = self.table.triggers
        self.table.triggers = [replace(t, enabled=node.enable) if t.name == node.name else t for t in triggers]

    def _switch_rows(self, node: Node) -> None:
        """The rows move with their partition, and without a word in the log."""
        table, other, transaction = self.table, self.session.table(node.other), self.session.current
        self.session.modify(other, "ALTER", "exclusive")
        for side, error in ((other, 22842), (table, 22843)):
            instances = side.database.cdc.of(side) if side.database.cdc else []
            if side.partitioning and not all(instance.allows_switch for instance in instances):
                raise SqlError(error, f"ALTER TABLE SWITCH failed: CDC on '{side.label}' does not allow it.")
        rows = self._rows()
        if table.partitioning:
            function, (place,) = table.partitioning[0].function, table.places([table.partitioning[1]])
            rows = [row for row in rows if function.number(row[1 + place]) == node.partition]
        self.store.insert(other, [row[1:] for row in rows], transaction)
        self.store.delete(table, [row[0] for row in rows], transaction)
        own, others, before = list(table.partition_ids), list(other.partition_ids), other.partition_ids
        transaction.steps.append((lambda: setattr(other, "partition_ids", before), None))
        here, there = node.partition - 1, node.other_partition - 1
        own[here], others[there] = others[there], own[here]
        table.partition_ids, other.partition_ids = own, others

    def _drop_constraint(self, node: Node) -> None:
        table, name = self.table, node.name.lower()
        if self.tracked and table.primary_key and table.primary_key.name.lower() == name:
            raise SqlError(4929, "Cannot alter the primary key of a table that is enabled for Change Data Capture.")
        for column in table.columns:
            if column.default and column.default.name.lower() == name:
                return self._replace(column, replace(column, default=None))
        for attribute in ("indexes", "foreign_keys", "checks"):
            kept = [constraint for constraint in getattr(table, attribute) if constraint.name.lower() != name]
            if len(kept) < len(getattr(table, attribute)):
                return setattr(table, attribute, kept)
        raise SqlError(3728, f"'{node.name}' is not a constraint.")

    def _refuse_if_used(self, column: Column) -> None:
        users: list[Index | ForeignKey] = [*self.table.indexes, *self.table.foreign_keys]
        if column.default or any(column.id in user.columns for user in users):
            raise SqlError(5074, f"A constraint or index is dependent on column '{column.name}'.")

    def _drop_column(self, node: Node) -> None:
        column = self.table.column(node.name)
        self._refuse_if_used(column)
        self.table.columns = [other for other in self.table.columns if other is not column]

    def _alter_column(self, node: Node) -> None:
        table, old, kind = self.table, self.table.column(node.column.name), self._type(node.column)
        new = replace(old, type=kind, nullable=node.column.nullable is not False)
        if replace(kind, length=0) != replace(old.type, length=0) or 0 < kind.length < old.type.length:
            self._refuse_if_used(replace(old, default=old.default if kind.name != old.type.name else None))
            new = replace(new, slot=self.store.add_slot(table))
            self.store.rewrite(table, old.slot, new.slot, lambda stored: convert(stored, old.type, kind))
        if not new.nullable and any(row[1 + table.columns.index(old)] is None for row in self._rows()):
            raise SqlError(515, f"Cannot insert the value NULL into column '{old.name}', table '{table.label}'.")
        self._replace(old, new)
        self.retyped = new if kind != old.type else None
