"""Turns a SELECT into SQLite's, whose columns are `o0`, `o1` and so on."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..errors import SqlError, not_modelled
from ..syntax.tokens import Node
from ..types import BIGINT
from . import catalog_locks, cdc_views, system_views
from .catalog import Table
from .expressions import ExpressionCompiler
from .scope import COLUMN, Scope, Source, Value
from .store import VISIBLE

# SQLite takes at most 500 terms in one compound SELECT.
MOST_TERMS = 400
HINTS = {"NOLOCK", "TABLOCK", "TABLOCKX", "HOLDLOCK", "UPDLOCK", "ROWLOCK", "READCOMMITTEDLOCK"}


@dataclass
class Query:
    sql: str
    columns: list[tuple[str, Value]]
    # The one table that it reads, if each of its rows is one of that table's. It gives their ids as `row_id`.
    table: Table | None = None


class Compiler(ExpressionCompiler):
    def query(self, node: Node, outer: Scope | None = None, with_ids: bool = False) -> Query:
        if node.kind == "values":
            rows = [[("", self.value(cell, Scope(outer=outer))) for cell in row] for row in node.rows]
            terms = [f"({', '.join(self.sql(value) for value in row)})" for row in self._aligned(rows)]
            names = ", ".join(f"column{place + 1} AS o{place}" for place in range(len(rows[0])))
            columns = [("", value) for value in self._aligned(rows)[0]]
            return Query(f"SELECT {names} FROM (VALUES {', '.join(terms)})", columns)
        if len(node.selects) == 1:
            query = self._select(node.selects[0], node.order, outer, with_ids)
        else:
            query = self._compound(node, outer)
        if node.offset:
            query.sql += f" LIMIT {self.count(node.fetch) if node.fetch else -1} OFFSET {self.count(node.offset)}"
        return query

    def count(self, node: Node) -> int:
        return int(self.evaluate(self.cast(self.value(node, Scope()), BIGINT)))

    def _aligned(self, rows: list[list[tuple[str, Value]]]) -> list[list[Value]]:
        if len({len(row) for row in rows}) > 1:
            raise SqlError(205, "All queries or rows that are combined must have an equal number of expressions.")
        columns = [self.unify([value for _, value in column]) for column in zip(*rows, strict=True)]
        return [list(row) for row in zip(*columns, strict=True)]

    def _compound(self, node: Node, outer: Scope | None) -> Query:
        queries = [self._select(select, [], outer, False) for select in node.selects]
        rows = self._aligned([_outputs(query) for query in queries])
        render = self.sql if set(node.operators) == {"UNION ALL"} else self.ordered
        sql = ""
        for number, (word, query, row) in enumerate(zip(["", *node.operators], queries, rows, strict=True), 1):
            sql += f" {word} SELECT {', '.join(f'{render(v)} AS o{i}' for i, v in enumerate(row))} FROM ({query.sql})"
            sql = sql if number % MOST_TERMS else f"SELECT * FROM ({sql})"
        whole = Query(sql, [(name, value) for (name, _), value in zip(queries[0].columns, rows[0], strict=True)])
        outputs = _outputs(whole)
        return Query(f"SELECT * FROM ({sql}){self._order(node.order, outputs, Scope([Source('', outputs)]))}", outputs)

    def _select(self, node: Node, order: list[tuple[Node, str]], outer: Scope | None, with_ids: bool) -> Query:
        scope = Scope(outer=outer)
        tail = self.from_where(node.sources, node.where, scope)
        scope.bare.clear()
        groups = [self.ordered(self.value(term, scope)) for term in node.group]
        grouped, scope.bare = {sql for _, sql in scope.bare}, []
        columns = [column for item in node.items for column in self._item(item, scope)]
        tail += f" GROUP BY {', '.join(groups)}" if groups else ""
        tail += f" HAVING {self.condition(node.having, scope)}" if node.having else ""
        tail += self._order(order, columns, scope)
        tail += f" LIMIT {self.count(node.top)}" if node.top else ""
        summary = bool(groups) or scope.aggregated
        for name, sql in scope.bare if summary else []:
            if sql not in grouped:
                raise SqlError(8120, f"Column '{name}' is in neither an aggregate function nor the GROUP BY clause.")
        render = self.ordered if node.distinct else self.sql
        items = [f"{render(value)} AS o{place}" for place, (_, value) in enumerate(columns)]
        plain = with_ids and len(scope.sources) == 1 and not summary and not node.distinct
        table = scope.sources[0].table if plain else None
        items += [f"{scope.sources[0].row_id} AS row_id"] if table else []
        return Query(f"SELECT {'DISTINCT ' * node.distinct}{', '.join(items)}{tail}", columns, table)

    def _item(self, item: Node, scope: Scope) -> list[tuple[str, Value]]:
        if item.kind == "item":
            return [
                (
                    item.alias or (item.value.name[-1] if item.value.kind == "column" else ""),
                    self.value(item.value, scope),
                )
            ]
        sources = [source for source in scope.sources if not item.table or source is scope.source(item.table[-1])]
        if not sources:
            raise SqlError(
                107, "The column prefix does not match with a table name or alias name used in the query.", 15
            )
        return [column for source in sources for column in source.columns]

    def _order(self, order: list[tuple[Node, str]], columns: list[tuple[str, Value]], scope: Scope) -> str:
        def term(node: Node) -> Value:
            if node.kind == "number":
                return columns[int(node.text) - 1][1]
            named = [
                value
                for name, value in columns
                if node.kind == "column" and [name.lower()] == [n.lower() for n in node.name]
            ]
            return named[0] if named else self.value(node, scope)

        return f" ORDER BY {', '.join(f'{self.ordered(term(node))} {way}' for node, way in order)}" if order else ""

    def from_where(self, sources: list[Node], where: Node | None, scope: Scope) -> str:
        sql = ""
        for node in sources:
            if node.kind == "changes":
                source = self._changes(node)
            else:
                source = self._table(node) if node.kind == "table" else self._derived(node, scope.outer)
            if scope.source(source.name):
                raise SqlError(1013, f'The name "{source.name}" is used twice in the FROM clause.')
            scope.sources.append(source)
            sql += f" {node.join} JOIN {source.sql}" if sql else f" FROM {source.sql}"
            sql += f" ON {self.condition(node.on, scope)}" if node.on else ""
        if sources:
            catalog_locks.wait_for_ddl(self, sources[0], where, scope)
        return sql + (f" WHERE {self.condition(where, scope)}" if where else "")

    def _alias(self) -> str:
        self.session.aliases += 1
        return f"a{self.session.aliases}"

    def _table(self, node: Node) -> Source:
        session = self.session
        table, rows = cdc_views.find(session, node.name) or system_views.find(session, node.name), "1"
        if table is None:
            table, rows = session.table(node.name), VISIBLE
            if node.hints - HINTS:
                raise not_modelled(f"the table hints {node.hints - HINTS}")
            held = "HOLDLOCK" in node.hints and "TABLOCK" in node.hints
            session.read(table, "exclusive" if "TABLOCKX" in node.hints else "shared" if held else "read")
            # Other reads are versioned, as on Azure. This one waits for any writer of the table.
            if "READCOMMITTEDLOCK" in node.hints:
                session.store.wait_for_writers(table, session.current)
        alias = self._alias()
        columns = [
            (column.name, Value(column.type, f"{alias}.{column.slot}", None, COLUMN)) for column in table.columns
        ]
        sql = f"(SELECT * FROM t{table.id} WHERE {rows}) AS {alias}"
        return Source(node.alias or node.name[-1], columns, sql, table if rows == VISIBLE else None, f"{alias}.id")

    def _changes(self, node: Node) -> Source:
        """cdc.fn_cdc_get_all_changes_<instance>, which refuses a range that the instance does not have."""
        session, cdc = self.session, self.session.database.cdc
        if cdc is None or (instance := cdc.instances.get(node.instance.lower())) is None:
            raise SqlError(208, f"Invalid object name 'cdc.fn_cdc_get_all_changes_{node.instance}'.")
        session.require(session.database, "SELECT", instance.source.schema, instance.source)
        first, last, option = (session.evaluate(argument).constant for argument in node.arguments)
        is_shut_out = instance.gating_role and not session.has_role(instance.gating_role)
        if is_shut_out or not (
            first and last and (cdc.min_lsn(instance.name) or b"\xff") <= first <= last <= (cdc.max_lsn or b"")
        ):
            raise SqlError(
                313,
                "An insufficient number of arguments were supplied for the procedure or function cdc.fn_cdc_get_all_changes_ ... .",
            )
        table, alias = instance.table, self._alias()
        position, _, _, operation = (column.slot for column in table.columns[:4])
        rows = f"{position} BETWEEN x'{first.hex()}' AND x'{last.hex()}'" + f" AND {operation} <> 3" * (option == "all")
        shown = [column for column in table.columns if column.name not in ("__$end_lsn", "__$command_id")]
        columns = [(column.name, Value(column.type, f"{alias}.{column.slot}", None, COLUMN)) for column in shown]
        return Source(node.alias, columns, f"(SELECT * FROM t{table.id} WHERE {rows}) AS {alias}")

    def _derived(self, node: Node, outer: Scope | None) -> Source:
        query, alias = self.query(node.inner, outer, with_ids=True), self._alias()
        names = node.columns or [name for name, _ in query.columns]
        if len(names) != len(query.columns) or "" in names:
            raise SqlError(8155, f"Every column of '{node.alias}' needs one name.")
        columns = [
            (name, replace(v, sql=f"{alias}.{v.sql}")) for name, (_, v) in zip(names, _outputs(query), strict=True)
        ]
        return Source(node.alias, columns, f"({query.sql}) AS {alias}", query.table, f"{alias}.row_id")


def _outputs(query: Query) -> list[tuple[str, Value]]:
    return [(name, replace(value, sql=f"o{place}")) for place, (name, value) in enumerate(query.columns)]
