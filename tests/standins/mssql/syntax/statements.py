from functools import lru_cache

from ..errors import SqlError
from .definitions import DefinitionParser
from .tokens import Node

MOST_CACHED_CHARS = 200_000


def parse(text: str) -> list[Node]:
    """The statements of a batch. As on the real server, one bad statement keeps all from running."""
    return _parse(text) if len(text) <= MOST_CACHED_CHARS else _parse.__wrapped__(text)


@lru_cache(maxsize=256)
def _parse(text: str) -> list[Node]:
    statements = StatementParser(text).statements("")
    if any(statement.kind == "create_schema" for statement in statements[1:]):
        raise SqlError(111, "'CREATE SCHEMA' must be the first statement in a query batch.", 15)
    return statements


class StatementParser(DefinitionParser):
    def statements(self, closer: str) -> list[Node]:
        statements = []
        while not (self.take(closer) if closer else self.peek().kind == "end"):
            if not self.take(";"):
                statements.append(self.statement())
        return statements

    def statement(self) -> Node:
        start = self.peek().start
        self.common_tables = {}
        if self.take("WITH"):
            name, _ = self.name(), self.expect("AS")
            self.common_tables = {name.lower(): self.enclosed(self.query)}
        if self.sees("SELECT"):
            statement = Node("select", query=self.query())
        elif self.peek().key in STATEMENTS:
            statement = getattr(self, STATEMENTS[self.next().key])()
        elif self.at == 0 and self.peek().key.startswith("SP_"):
            statement = self._execute()
        else:
            raise self.unexpected()
        statement.text = self.text[start : self.peek().start].strip()
        self.take(";")
        return statement

    def _insert(self) -> Node:
        if self.take("BULK"):
            table, declared = self.dotted(), self.listed(lambda: self._column()[0])
            return Node("insert_bulk", table=table, columns=declared, hints=self.hints())
        self.take("INTO")
        table, hints = self.table_name(), self.hints()
        if self.take("EXEC"):
            return Node("insert_executed", table=table, call=self._execute())
        columns = self.listed(self.name) if self.sees("(") else None
        if self.take("DEFAULT VALUES"):
            columns, rows = [], Node("values", rows=[[]])
        else:
            rows = self.values() if self.sees("VALUES") else self.query()
        return Node("insert", table=table, hints=hints, columns=columns, rows=rows)

    def _update(self) -> Node:
        top, target = self.top(), Node("table", name=self.dotted(), alias=None, hints=self.hints(), join="", on=None)
        self.expect("SET")
        sets = self.separated(self._assignment)
        return Node("update", top=top, target=target, sets=sets, sources=self.sources(), where=self.where())

    def _assignment(self) -> tuple[str, Node]:
        name = self.dotted()
        return name[-1], self._assigned(Node("column", name=name))

    def _assigned(self, old: Node) -> Node:
        operator, value = self.expect("=", "+=", "-=", "*=", "/="), self.value()
        return value if operator == "=" else Node("arithmetic", operator=operator[0], left=old, right=value)

    def _delete(self) -> Node:
        top, _ = self.top(), self.take("FROM")
        target = Node("table", name=self.dotted(), alias=None, hints=self.hints(), join="", on=None)
        return Node("delete", top=top, target=target, sources=self.sources(), where=self.where())

    def _truncate(self) -> Node:
        return Node("truncate", name=self.expect("TABLE") and self.dotted())

    def _begin(self) -> Node:
        if self.take("TRANSACTION", "TRAN"):
            return Node("begin", name=self.name() if self.sees_name() else None)
        return Node("block", statements=self.statements("END"))

    def _end_transaction(self) -> Node:
        word = self.peek(-1).key.lower()
        named = self.take("TRANSACTION", "TRAN", "WORK") and self.sees_name()
        return Node(word, name=self.name() if named else None)

    def _if(self) -> Node:
        return Node(
            "if", condition=self.expression(), then=self.statement(), otherwise=self.take("ELSE") and self.statement()
        )

    def _while(self) -> Node:
        return Node("while", condition=self.expression(), body=self.statement())

    def declarations(self) -> Node:
        if self.peek(1).key == "TABLE":
            name, _ = self.next().text, self.next()
            return Node("create_table", name=[name], elements=self.enclosed(self._elements), partitioning=None)

        def declaration() -> Node:
            name, _, declared = self.next().text, self.take("AS"), self.data_type()
            self.take("OUTPUT", "OUT")
            return Node("declaration", name=name, type=declared, value=self.value() if self.take("=") else None)

        return Node("declare", variables=self.separated(declaration))

    def _set(self) -> Node:
        if self.peek().kind == "variable":
            name = self.next().text
            return Node("assign", name=name, value=self._assigned(Node("variable", text=name)))
        if self.take("IDENTITY_INSERT"):
            return Node("identity_insert", table=self.dotted(), on=self.expect("ON", "OFF") == "ON")
        if self.take("TRANSACTION ISOLATION LEVEL"):
            level = self.expect("READ COMMITTED", "READ UNCOMMITTED", "REPEATABLE READ", "SERIALIZABLE", "SNAPSHOT")
            return Node("option", names=["ISOLATION"], value=level)
        names = self.separated(lambda: self.next().key)
        return Node("option", names=names, value=self.next().key if self.peek().kind == "word" else self.integer())

    def _execute(self) -> Node:
        if self.sees("("):
            return Node("execute", name=["sp_executesql"], status=None, arguments=[(None, self.enclosed(self.value))])
        status = self.next().text if self.peek(1).key == "=" else None
        self.take("=")
        name = self.dotted()
        has_arguments = self.peek().kind in ("variable", "string", "number", "binary") or self.sees("NULL")
        return Node(
            "execute", name=name, status=status, arguments=self.separated(self._argument) if has_arguments else []
        )

    def _argument(self) -> tuple[str | None, Node]:
        name = self.next().text if self.peek(1).key == "=" else None
        self.take("=")
        value = self.factor()
        if value.kind not in ("variable", "string", "number", "binary", "null", "negate"):
            raise self.unexpected()
        return name, value

    def _use(self) -> Node:
        return Node("use", name=self.name())

    def _print(self) -> Node:
        return Node("print", value=self.value())

    def _throw(self) -> Node:
        return Node("throw", arguments=self.separated(self.value))

    def _grant(self) -> Node:
        def right() -> str:
            words = []
            while self.peek().key not in (",", "ON", "TO", "FROM"):
                words.append(self.next().key)
            return " ".join(words)

        granted, rights, on = self.peek(-1).key == "GRANT", self.separated(right), None
        if self.take("ON"):
            on = (self.take("SCHEMA ::", "OBJECT ::") == "SCHEMA ::", self.dotted())
        return Node("grant", granted=granted, rights=rights, on=on, user=self.expect("TO", "FROM") and self.name())

    def _kill(self) -> Node:
        return Node("kill", session=self.integer())

    def _dbcc(self) -> Node:
        _, table, _ = self.expect("CHECKIDENT ("), self.value(), self.expect(", RESEED")
        value = self.integer() if self.take(",") else None
        self.expect(") WITH NO_INFOMSGS", ")")
        return Node("reseed", table=table, value=value)

    def _reconfigure(self) -> Node:
        """Options take effect at once."""
        return Node("block", statements=[])

    def _backup(self) -> Node:
        kind, _, name = self.peek(-1).key.lower(), self.expect("DATABASE"), self.name()
        _, file = self.expect("TO DISK =", "FROM DISK ="), self.value()
        if self.take("WITH"):
            self.separated(lambda: self.expect("INIT", "REPLACE", "KEEP_CDC"))
        return Node(kind, name=name, file=file)


STATEMENTS = {
    "ALTER": "alter",
    "BACKUP": "_backup",
    "BEGIN": "_begin",
    "COMMIT": "_end_transaction",
    "CREATE": "create",
    "DBCC": "_dbcc",
    "KILL": "_kill",
    "RECONFIGURE": "_reconfigure",
    "DECLARE": "declarations",
    "DELETE": "_delete",
    "DROP": "drop",
    "EXEC": "_execute",
    "EXECUTE": "_execute",
    "GRANT": "_grant",
    "IF": "_if",
    "INSERT": "_insert",
    "PRINT": "_print",
    "RESTORE": "_backup",
    "REVOKE": "_grant",
    "ROLLBACK": "_end_transaction",
    "SAVE": "_end_transaction",
    "SET": "_set",
    "THROW": "_throw",
    "TRUNCATE": "_truncate",
    "UPDATE": "_update",
    "USE": "_use",
    "WHILE": "_while",
}
