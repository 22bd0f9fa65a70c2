"""Expressions and SELECT."""

from collections.abc import Mapping

from .tokens import Node, Tokens

COMPARISONS = ("=", "<>", "!=", "<", "<=", ">", ">=")
CHANGE_FUNCTION = "fn_cdc_get_all_changes_"


class QueryParser(Tokens):
    # The queries of the statement's WITH clause, by name.
    common_tables: Mapping[str, Node] = {}

    def expression(self) -> Node:
        """A value or a condition. The compiler tells them apart."""
        return self._joined("OR")

    def _joined(self, word: str) -> Node:
        terms: list[Node] = []
        while not terms or self.take(word):
            terms.append(self._joined("AND") if word == "OR" else self._negation())
        return terms[0] if len(terms) == 1 else Node("logic", word=word, terms=terms)

    def _negation(self) -> Node:
        if self.take("NOT"):
            return Node("not", inner=self._negation())
        if self.take("EXISTS"):
            return Node("exists", query=self.enclosed(self.query))
        left = self.value()
        if self.peek().key in COMPARISONS:
            return Node("compare", operator=self.next().key, left=left, right=self.value())
        negated = self.take("IS NOT NULL")
        if negated or self.take("IS NULL"):
            test = Node("is_null", inner=left)
        else:
            negated = self.take("NOT") if self.peek(1).key in ("IN", "LIKE", "BETWEEN") else None
            test = self._membership(left)
        return Node("not", inner=test) if negated else test

    def _membership(self, left: Node) -> Node:
        if self.take("IN"):
            if self.peek(1).key == "SELECT":
                return Node("in_query", left=left, query=self.enclosed(self.query))
            return Node("in_list", left=left, items=self.listed(self.value))
        if self.take("LIKE"):
            return Node("like", left=left, pattern=self.value(), escape=self.take("ESCAPE") and self.value())
        if self.take("BETWEEN"):
            low = Node("compare", operator=">=", left=left, right=self.value())
            self.expect("AND")
            return Node("logic", word="AND", terms=[low, Node("compare", operator="<=", left=left, right=self.value())])
        return left

    def value(self) -> Node:
        left = self._product()
        while self.peek().key in ("+", "-", "&", "|", "^"):
            left = Node("arithmetic", operator=self.next().key, left=left, right=self._product())
        return left

    def _product(self) -> Node:
        left = self.factor()
        while self.peek().key in ("*", "/", "%"):
            left = Node("arithmetic", operator=self.next().key, left=left, right=self.factor())
        return left

    def factor(self) -> Node:
        if self.take("-"):
            return Node("negate", inner=self.factor())
        self.take("+")
        inner = self._primary()
        if self.take("AT TIME ZONE"):
            inner = Node("at_time_zone", inner=inner, zone=self._primary())
        return Node("collate", inner=inner, collation=self.name()) if self.take("COLLATE") else inner

    def _primary(self) -> Node:
        token = self.peek()
        if token.kind in ("string", "binary", "number", "variable"):
            return Node(token.kind, text=self.next().text)
        if word := self.take("NULL", "DEFAULT"):
            return Node(word.lower())
        if self.sees("( SELECT"):
            return Node("subquery", query=self.enclosed(self.query))
        if self.sees("("):
            return self.enclosed(self.expression)
        if self.take("CASE"):
            return self._case()
        if word := self.take("CAST (", "CONVERT (", "TRY_CAST (", "TRY_CONVERT ("):
            return self._cast(word)
        if self.take("NEXT VALUE FOR"):
            return Node("next_value", name=self.dotted())
        if self.take("$ PARTITION ."):
            return Node("partition_number", function=self.name(), inner=self.enclosed(self.value))
        if self.take("CURRENT_TIMESTAMP"):
            return Node("call", name=["getdate"], arguments=[], distinct=False, over=None)
        name = [self.next().text] if token.key in ("LEFT", "RIGHT") else self.dotted()
        if self.take("::"):
            return Node("clr_call", type=name[0], method=self.name(), arguments=self.listed(self.value))
        return self._call(name) if self.take("(") else Node("column", name=name)

    def _case(self) -> Node:
        subject = None if self.sees("WHEN") else self.value()
        branches = []
        while self.take("WHEN"):
            test = Node("compare", operator="=", left=subject, right=self.value()) if subject else self.expression()
            self.expect("THEN")
            branches.append((test, self.value()))
        otherwise = self.value() if self.take("ELSE") else Node("null")
        self.expect("END")
        return Node("case", branches=branches, otherwise=otherwise)

    def _cast(self, word: str) -> Node:
        if "CAST" in word:
            inner, _, target = self.value(), self.expect("AS"), self.data_type()
        else:
            target, _, inner = self.data_type(), self.expect(","), self.value()
        style = self.integer() if "CONVERT" in word and self.take(",") else None
        self.expect(")")
        return Node("cast", inner=inner, type=target, style=style, lenient=word.startswith("TRY"))

    def _call(self, name: list[str]) -> Node:
        distinct = bool(self.take("DISTINCT"))
        arguments = [] if self.take("*") or self.sees(")") else self.separated(self.expression)
        self.expect(")")
        over = None
        if self.take("OVER ("):
            partition = self.separated(self.value) if self.take("PARTITION BY") else []
            over = Node("over", partition=partition, order=self._order())
            self.expect(")")
        return Node("call", name=name, arguments=arguments, distinct=distinct, over=over)

    def data_type(self) -> Node:
        name = ["float"] if self.take("DOUBLE PRECISION") else self.dotted()
        sizes = self.listed(lambda: -1 if self.take("MAX") else self.integer()) if self.sees("(") else []
        return Node("type", name=name[-1].lower(), sizes=sizes)

    def _order(self) -> list[tuple[Node, str]]:
        if not self.take("ORDER BY"):
            return []
        return self.separated(lambda: (self.value(), self.take("ASC", "DESC") or "ASC"))

    def query(self) -> Node:
        selects, operators = [self._select()], []
        while operator := self.take("UNION ALL", "UNION", "EXCEPT", "INTERSECT"):
            operators.append(operator)
            selects.append(self._select())
        order, offset, fetch = self._order(), None, None
        if order and self.take("OFFSET"):
            offset, _ = self.value(), self.expect("ROWS", "ROW")
            if self.take("FETCH NEXT", "FETCH FIRST"):
                fetch, _ = self.value(), self.expect("ROWS ONLY", "ROW ONLY")
        self.take("OPTION ( KEEPFIXED PLAN )")
        return Node("query", selects=selects, operators=operators, order=order, offset=offset, fetch=fetch)

    def top(self) -> Node | None:
        return self._primary() if self.take("TOP") else None

    def _select(self) -> Node:
        self.expect("SELECT")
        return Node(
            "select",
            distinct=self.take("DISTINCT", "ALL") == "DISTINCT",
            top=self.top(),
            items=self.separated(self._item),
            into=self.dotted() if self.take("INTO") else None,
            sources=self.sources(),
            where=self.where(),
            group=self.separated(self.value) if self.take("GROUP BY") else [],
            having=self.expression() if self.take("HAVING") else None,
        )

    def where(self) -> Node | None:
        return self.expression() if self.take("WHERE") else None

    def _item(self) -> Node:
        if self.take("*"):
            return Node("star", table=[])
        if self.peek(1).key == "=":
            target = self.next().text if self.peek().kind == "variable" else self.name()
            self.next()
            return Node("item", value=self.value(), alias=target)
        value = self.value()
        if value.kind == "column" and self.take(". *"):
            return Node("star", table=value.name)
        return Node("item", value=value, alias=self._alias())

    def _alias(self) -> str | None:
        if self.take("AS") and self.peek().kind == "string":
            return self.next().text[1:-1]
        return self.name() if self.sees_name() and not self.sees("OFFSET") else None

    def sources(self) -> list[Node]:
        """The FROM clause: each source with the `join` and `on` that attach it."""
        sources = []
        join = self.take("FROM") and "CROSS JOIN"
        while join:
            source = self._source()
            source.join = join.split()[0] if join[0] in "LRF" else ""
            source.on = None if join in ("CROSS JOIN", ",") else self.expect("ON") and self.expression()
            sources.append(source)
            outer = [f"{side}{outer} JOIN" for side in ("LEFT", "RIGHT", "FULL") for outer in ("", " OUTER")]
            join = self.take(",", "JOIN", "INNER JOIN", "CROSS JOIN", *outer)
        return sources

    def _source(self) -> Node:
        if not self.take("("):
            name = self.table_name()
            if self.sees("("):
                return self._change_function(name)
            if len(name) == 1 and name[0].lower() in self.common_tables:
                inner = self.common_tables[name[0].lower()]
                return Node("derived", inner=inner, alias=self._alias() or name[0], columns=None)
            return Node("table", name=name, alias=self._alias(), hints=self.hints())
        inner = self.values() if self.sees("VALUES") else self.query()
        self.expect(")")
        if (alias := self._alias()) is None:
            raise self.unexpected()
        return Node("derived", inner=inner, alias=alias, columns=self.listed(self.name) if self.sees("(") else None)

    def table_name(self) -> list[str]:
        return [self.next().text] if self.peek().kind == "variable" else self.dotted()

    def _change_function(self, name: list[str]) -> Node:
        instance = name[-1].removeprefix(CHANGE_FUNCTION)
        if instance == name[-1]:
            raise self.unexpected()
        return Node("changes", instance=instance, arguments=self.listed(self.value), alias=self._alias() or name[-1])

    def hints(self) -> set[str]:
        if not self.sees("WITH ("):
            return set()
        self.next()
        return {hint.upper() for hint in self.listed(self.name)}

    def values(self) -> Node:
        self.expect("VALUES")
        return Node("values", rows=self.separated(lambda: self.listed(self.value)))
