"""CREATE, ALTER and DROP."""

from typing import Any

from .queries import QueryParser
from .tokens import Node

CONSTRAINT_WORDS = ("CONSTRAINT", "PRIMARY", "UNIQUE", "FOREIGN", "REFERENCES", "CHECK", "DEFAULT")


class DefinitionParser(QueryParser):
    def create(self) -> Node:
        if self.take("TABLE"):
            name = self.dotted()
            elements = self.enclosed(self._elements)
            return Node("create_table", name=name, elements=elements, partitioning=self._storage_options())
        if self.take("PARTITION FUNCTION"):
            return self._create_partition_function()
        if self.take("PARTITION SCHEME"):
            scheme, function = self.name(), self.expect("AS PARTITION") and self.name()
            self.expect("ALL TO")
            self.listed(self.name)
            return Node("create_partition_scheme", name=scheme, function=function)
        if self.take("CLUSTERED COLUMNSTORE INDEX"):
            index = Node("columnstore", name=self.name())
            return Node("alter_table", name=self.expect("ON") and self.dotted(), actions=[index])
        if self.take("DATABASE"):
            return self._create_database()
        if self.take("TRIGGER"):
            return self._create_trigger()
        if self.take("SCHEMA"):
            return Node("create_schema", name=self.name(), owner=self.take("AUTHORIZATION") and self.name())
        if self.take("TYPE"):
            name, _, base = self.dotted(), self.expect("FROM"), self.data_type()
            self.take("NOT NULL", "NULL")
            return Node("create_type", name=name, base=base)
        if self.take("SEQUENCE"):
            name, _, start = self.dotted(), self.expect("START WITH"), self.integer()
            increment = self.integer() if self.take("INCREMENT BY") else 1
            return Node("create_sequence", name=name, start=start, increment=increment)
        if self.take("SECURITY POLICY"):
            _ = self.dotted(), self.expect("ADD FILTER PREDICATE"), self.value(), self.expect("ON")
            return Node("alter_table", name=self.dotted(), actions=[Node("filter")])
        if self.take("LOGIN"):
            return Node("create_login", name=self.name(), password=self.expect("WITH PASSWORD =") and self.value())
        if self.take("USER"):
            user = self.name()
            self.take("FROM EXTERNAL PROVIDER")
            return Node("create_user", login=self.name() if self.take("FOR LOGIN", "FROM LOGIN") else user)
        return self._create_index()

    def statements(self, closer: str) -> list[Node]:
        raise NotImplementedError

    def _create_partition_function(self) -> Node:
        name, declared, side = self.name(), self.enclosed(self.data_type), self.expect("AS RANGE") and self.next().key
        bounds = self.expect("FOR VALUES") and self.listed(self.value)
        return Node("create_partition_function", name=name, type=declared, side=side, bounds=bounds)

    def _create_trigger(self) -> Node:
        name, _, table, _ = self.dotted()[-1], self.expect("ON"), self.dotted(), self.expect("AFTER", "FOR")
        verbs = self.separated(lambda: self.expect("INSERT", "UPDATE", "DELETE"))
        self.take("NOT FOR REPLICATION")
        self.expect("AS")
        body = [s for s in self.statements("END" if self.take("BEGIN") else "") if s.kind != "option"]
        return Node("alter_table", name=table, actions=[Node("trigger", name=name, verbs=verbs, body=body)])

    def _create_database(self) -> Node:
        name = self.name()
        self.take("CONTAINMENT = NONE")
        while self.take("ON PRIMARY", "LOG ON", "ON"):
            self.listed(lambda: (self.next(), self.expect("="), self.next(), self.take("KB", "MB", "GB", "%")))
        collation = self.take("COLLATE") and self.name()
        if self.take("WITH"):
            self.separated(lambda: (self.next(), self.expect("="), self.next()))
        return Node("create_database", name=name, collation=collation)

    def _create_index(self) -> Node:
        unique = bool(self.take("UNIQUE"))
        self.take("CLUSTERED", "NONCLUSTERED")
        _, name, _, table = self.expect("INDEX"), self.name(), self.expect("ON"), self.dotted()
        key = self._key_columns()
        included = self.listed(self.name) if self.take("INCLUDE") else []
        index = Node("index", name=name, included=included, unique=unique, where=self.where(), **key)
        self._storage_options()
        return Node("alter_table", name=table, actions=[index])

    def _key_columns(self) -> dict[str, Any]:
        columns = self.listed(lambda: (self.name(), self.take("ASC", "DESC")))
        return {
            "columns": [name for name, _ in columns],
            "descending": [name for name, way in columns if way == "DESC"],
        }

    def _storage_options(self) -> tuple[str, str] | None:
        """They change where rows lie, never what they are. Returns a partition scheme with its column."""
        partitioning = None
        if self.sees("WITH ("):
            self.next()
            self.listed(lambda: (self.next(), self.expect("="), self.next()))
        while self.take("ON", "TEXTIMAGE_ON"):
            if self.peek(1).key == "(":
                partitioning = self.name(), self.enclosed(self.name)
            else:
                self.next()
        return partitioning

    def _elements(self) -> list[Node]:
        elements: list[Node] = []
        while not elements or (self.take(",") and not self.sees(")")):
            elements += [self._constraint(None)] if self.peek().key in CONSTRAINT_WORDS else self._column()
        return elements

    def _column(self) -> list[Node]:
        """A column and the constraints written beside it."""
        column = Node("column", name=self.name(), type=None, nullable=None, identity=None, collation=None)
        start = self.peek(1).start
        column.computed = self.value() if self.take("AS") else None
        if column.computed:
            column.computed = Node(**vars(column.computed), source=self.text[start : self.peek().start].strip())
            column.computed.is_persisted = bool(self.take("PERSISTED"))
        column.type = None if column.computed else self.data_type()
        column.column_set = column.fill = column.masked = False
        column.default = None
        constraints = []
        while True:
            if word := self.take("NOT NULL", "NULL"):
                column.nullable = word == "NULL"
            elif self.take("IDENTITY"):
                column.identity = tuple(self.listed(self.integer)) if self.sees("(") else (1, 1)
            elif self.take("COLLATE"):
                column.collation = self.name()
            elif self.take("COLUMN_SET FOR ALL_SPARSE_COLUMNS"):
                column.column_set = True
            elif self.take("MASKED WITH ( FUNCTION ="):
                column.masked = bool(self.value() and self.expect(")"))
            elif self.take("WITH VALUES"):
                column.fill = True
            elif self.peek().key in CONSTRAINT_WORDS:
                constraints.append(self._constraint(column.name))
                if constraints[-1].kind == "default":
                    column.default = constraints.pop()
            elif not self.take("SPARSE", "ROWGUIDCOL", "NOT FOR REPLICATION"):
                return [column, *constraints]

    def _constraint(self, column: str | None) -> Node:
        name = self.name() if self.take("CONSTRAINT") else None
        if word := self.take("PRIMARY KEY", "UNIQUE"):
            self.take("CLUSTERED", "NONCLUSTERED")
            key = {"columns": [column], "descending": []} if column and not self.sees("(") else self._key_columns()
            self._storage_options()
            return Node("key", name=name, primary=word != "UNIQUE", **key)
        if self.take("CHECK"):
            return Node("check", name=name, condition=self.enclosed(self.expression), trusted=True)
        if self.take("DEFAULT"):
            start, value = self.peek().start, self.value()
            text = self.text[start : self.peek().start].strip()
            return Node(
                "default", name=name, value=value, text=text, column=column or self.expect("FOR") and self.name()
            )
        self.take("FOREIGN KEY")
        columns = self.listed(self.name) if self.sees("(") else [column or self.name()]
        _, parent = self.expect("REFERENCES"), self.dotted()
        parent_columns = self.listed(self.name) if self.sees("(") else None
        rules = {}
        while event := self.take("ON DELETE", "ON UPDATE"):
            rules[event[3:]] = self.expect("NO ACTION", "CASCADE", "SET NULL")
        self.take("NOT FOR REPLICATION")
        return Node(
            "foreign_key",
            name=name,
            columns=columns,
            parent=parent,
            parent_columns=parent_columns,
            rules=rules,
            trusted=True,
        )

    def alter(self) -> Node:
        if self.take("DATABASE"):
            name = None if self.take("CURRENT") else self.name()
            _, option = self.expect("SET"), self.next().key
            self.take("=")
            value = self.take("ON", "OFF", "SIMPLE", "FULL", "FORCED", "DISABLED")
            return Node(
                "alter_database", name=name, option=option, value=value, force=self.take("WITH ROLLBACK IMMEDIATE")
            )
        if self.take("SEQUENCE"):
            sequence, _, start = self.dotted(), self.expect("RESTART WITH"), self.integer()
            return Node("restart_sequence", name=sequence, start=start)
        if self.take("PARTITION FUNCTION"):
            function, _ = self.name(), self.expect("( ) SPLIT RANGE")
            return Node("split_partition", name=function, bound=self.enclosed(self.value))
        if self.take("ROLE"):
            return Node("add_member", role=self.name(), user=self.expect("ADD MEMBER") and self.name())
        if self.take("LOGIN"):
            return Node("alter_login", name=self.name(), password=self.expect("WITH PASSWORD =") and self.value())
        if self.take("SCHEMA"):
            return Node("transfer", schema=self.name(), table=self.expect("TRANSFER") and self.dotted())
        self.expect("TABLE")
        return Node("alter_table", name=self.dotted(), actions=self._table_actions())

    def _table_actions(self) -> list[Node]:
        validation = self.take("WITH CHECK", "WITH NOCHECK")
        if self.take("ADD"):
            elements = self._elements()
            for element in elements:
                element.trusted = validation != "WITH NOCHECK"
            return elements
        if word := self.take("ENABLE TRIGGER", "DISABLE TRIGGER"):
            return [Node("switch_trigger", name=self.name(), enable=word.startswith("ENABLE"))]
        if self.take("SWITCH"):
            own, _, other = self._partition_number(), self.expect("TO"), self.dotted()
            return [Node("switch_rows", partition=own, other=other, other_partition=self._partition_number())]
        if self.take("ALTER COLUMN"):
            return [Node("alter_column", column=self._column()[0])]
        if self.take("DROP COLUMN"):
            return [Node("drop_column", name=name) for name in self.separated(self.name)]
        if self.take("DROP CONSTRAINT"):
            return [Node("drop_constraint", name=name) for name in self.separated(self.name)]
        enable = self.expect("CHECK CONSTRAINT", "NOCHECK CONSTRAINT") == "CHECK CONSTRAINT"
        names = None if self.take("ALL") else self.separated(self.name)
        return [Node("switch_constraints", names=names, enable=enable, validate=validation == "WITH CHECK")]

    def _partition_number(self) -> int:
        return self.integer() if self.take("PARTITION") else 1

    def drop(self) -> Node:
        what = self.expect("TABLE", "DATABASE", "SCHEMA", "INDEX", "LOGIN").lower()
        if_exists = bool(self.take("IF EXISTS"))
        if what == "index":
            action = Node("drop_constraint", name=self.name())
            return Node("alter_table", name=self.expect("ON") and self.dotted(), actions=[action])
        return Node(f"drop_{what}", names=self.separated(self.dotted), if_exists=if_exists)
