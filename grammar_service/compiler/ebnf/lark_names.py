"""Resolves the names of a Lark grammar: imports, terminals and templates."""

from collections.abc import Mapping

from replique.grammar_service.compiler.digests import digest_of
from replique.grammar_service.compiler.ebnf.expressions import (
    Atomic,
    Definitions,
    Expr,
    Name,
    OneOf,
    Repeated,
    Series,
    SourceError,
    one_of,
    with_children,
)
from replique.grammar_service.compiler.ebnf.lark_syntax import (
    Definition,
    Import,
    LarkReader,
    Statements,
)
from replique.grammar_service.compiler.ebnf.reader import check_depth
from replique.grammar_service.compiler.work import Meter, Refusal

_START = "start"

# Each matches what Lark's own terminal of that name does.
_LIBRARY = {
    "common": {
        "DIGIT": "/[0-9]/",
        "HEXDIGIT": "DIGIT | /[A-Fa-f]/",
        "INT": "DIGIT+",
        "SIGNED_INT": "/[+-]/? INT",
        "DECIMAL": '"." INT | INT "." INT?',
        "_EXP": "/[Ee]/ SIGNED_INT",
        "FLOAT": "DECIMAL | (DECIMAL | INT) _EXP",
        "SIGNED_FLOAT": "/[+-]/? FLOAT",
        "NUMBER": "INT | FLOAT",
        "SIGNED_NUMBER": "/[+-]/? NUMBER",
        "ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/',
        "LCASE_LETTER": "/[a-z]/",
        "UCASE_LETTER": "/[A-Z]/",
        "LETTER": "LCASE_LETTER | UCASE_LETTER",
        "WORD": "LETTER+",
        "CNAME": '(LETTER | "_") (LETTER | DIGIT | "_")*',
        "WS_INLINE": r"/[ \t]+/",
        "WS": r"/[ \t\n\f\r]+/",
        "CR": r'"\r"',
        "LF": r'"\n"',
        "NEWLINE": "(CR? LF)+",
        "SH_COMMENT": "/#.*/",
        "CPP_COMMENT": r"/\/\/.*/",
        "C_COMMENT": r"/\/\*([^*]|\*+[^*\/])*\*+\//",
        "SQL_COMMENT": "/--.*/",
    },
    "unicode": {"WS_INLINE": r"/[ \t\xa0]+/", "WS": r"/[ \t\n\f\r\xa0]+/"},
}


def _is_terminal(name: str) -> bool:
    return name.rpartition(".")[2].lstrip("_")[0].isupper()


class Resolver:
    """Inlines terminals, and makes a rule of each distinct use of a template."""

    def __init__(self, statements: Statements, meter: Meter, max_depth: int) -> None:
        self._statements = statements
        self._meter = meter
        self._max_depth = max_depth
        self._definitions: dict[str, Definition] = {}
        self._aliases = {(each.module, each.name): each.alias for each in statements.imports}
        self._terminals: dict[str, Expr | None] = {}
        """None while a terminal's own body is being resolved."""
        self._uses: dict[tuple[str, bytes], str] = {}
        self._pending: list[tuple[str, Definition, list[Expr]]] = []
        self._depth = 0

    def resolve(self) -> Definitions:
        for statement in self._statements.imports:
            self._import(statement)
        for definition in self._statements.definitions:
            self._define(definition)
        if _START not in self._definitions:
            raise Refusal(f"has no rule named {_START}, where a Lark grammar begins")
        rules = {"": self._resolve(Name(_START, self._definitions[_START].offset), {}, False)}
        for name, definition, arguments in self._pending:
            bound = dict(zip(definition.parameters, arguments, strict=True))
            rules[name] = self._resolve(definition.body, bound, False)
        ignored = [
            Atomic(self._resolve(body, {}, True), at) for body, at in self._statements.ignored
        ]
        return Definitions("", rules, list(ignored))

    def _import(self, statement: Import) -> None:
        module, name, alias, offset = statement
        if module not in _LIBRARY:
            raise SourceError(offset, "%import is supported only from common and unicode")
        if name not in _LIBRARY[module]:
            raise SourceError(offset, f"{module} has no terminal named {name:.60}")
        if alias not in self._definitions:
            reader = LarkReader(_LIBRARY[module][name], self._meter, self._max_depth)
            body = self._localised(reader.alternatives(), module, offset)
            self._definitions[alias] = Definition(alias, offset, body)

    def _localised(self, expr: Expr, module: str, offset: int) -> Expr:
        """A part that is imported too goes by its alias, so that `%override` reaches it."""
        if isinstance(expr, Series | OneOf | Repeated):
            children = [self._localised(child, module, offset) for child in expr.children]
            return with_children(expr, children)
        if not isinstance(expr, Name):
            return expr
        local = self._aliases.get((module, expr.name), f"{module}.{expr.name}")
        self._import(Import(module, expr.name, local, offset))
        return Name(local, offset)

    def _define(self, definition: Definition) -> None:
        name, offset = definition.name, definition.offset
        earlier = self._definitions.get(name)
        if earlier and not definition.directive:
            raise SourceError(offset, f"{name:.60} is defined twice")
        if definition.directive and not earlier:
            raise SourceError(offset, f"there is no {name:.60} to {definition.directive}")
        if definition.parameters and (_is_terminal(name) or definition.is_lazy):
            raise SourceError(offset, "a terminal cannot be a template")
        if earlier and definition.directive == "extend":
            if definition.parameters != earlier.parameters:
                raise SourceError(offset, f"{name:.60} was defined with other parameters")
            options = earlier.body.children if isinstance(earlier.body, OneOf) else [earlier.body]
            self._meter.spend(len(options) // 8)
            definition = earlier._replace(body=one_of([*options, definition.body]))
        self._definitions[name] = definition

    def _resolve(self, expr: Expr, bound: Mapping[str, Expr], in_terminal: bool) -> Expr:
        self._meter.spend()
        if isinstance(expr, Name):
            return self._reference(expr, bound, in_terminal)
        if not isinstance(expr, Series | OneOf | Repeated):
            return expr
        children = [self._resolve(child, bound, in_terminal) for child in expr.children]
        return with_children(expr, children)

    def _reference(self, use: Name, bound: Mapping[str, Expr], in_terminal: bool) -> Expr:
        value = bound.get(use.name, use)
        if use.name in bound and not self._is_bare_template(value):
            if use.children:
                raise SourceError(use.offset, f"{use.name:.60} is not a template")
            return value
        assert isinstance(value, Name)
        if not (definition := self._definitions.get(value.name)):
            raise SourceError(use.offset, f"{value.name:.60} is not defined")
        if len(use.children) != (count := len(definition.parameters)):
            raise SourceError(use.offset, f"{value.name:.60} takes {count} arguments")
        if in_terminal and not _is_terminal(value.name):
            raise SourceError(use.offset, f"a terminal cannot hold the rule {value.name:.60}")
        if _is_terminal(value.name) or definition.is_lazy:
            return self._terminal(definition, use)
        arguments = [self._argument(argument, bound) for argument in use.children]
        self._meter.spend(4 * len(arguments))
        key = value.name, digest_of(tuple(arguments)) if arguments else b""
        if key not in self._uses:
            self._uses[key] = f"{len(self._uses)}"
            self._pending.append((self._uses[key], definition, arguments))
        return Name(self._uses[key], use.offset)

    def _argument(self, argument: Expr, bound: Mapping[str, Expr]) -> Expr:
        """A template may itself be an argument."""
        value = argument
        if isinstance(argument, Name) and not argument.children:
            value = bound.get(argument.name, argument)
        return value if self._is_bare_template(value) else self._resolve(argument, bound, False)

    def _is_bare_template(self, expr: Expr) -> bool:
        if not isinstance(expr, Name) or expr.children:
            return False
        return expr.name in self._definitions and bool(self._definitions[expr.name].parameters)

    def _terminal(self, definition: Definition, use: Name) -> Expr:
        name = definition.name
        if name not in self._terminals:
            self._terminals[name] = None
            self._depth += 1 + definition.body.depth
            check_depth(self._depth, self._max_depth)
            body = self._resolve(definition.body, {}, True)
            check_depth(body.depth, self._max_depth)
            self._depth -= 1 + definition.body.depth
            self._terminals[name] = Atomic(body, definition.offset, definition.is_lazy)
        if (terminal := self._terminals[name]) is None:
            raise SourceError(use.offset, f"the terminal {name:.60} holds itself; make it a rule")
        return terminal
