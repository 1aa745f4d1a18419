"""Compiles one request's schemas, and retries those that may be relaxed until they compile.

Most keywords are relaxed where they are read. Two failures show too late for that: running out of
work, and a schema that nothing satisfies. Each costs a new attempt with one more keyword skipped.

The budgets here are constants, since they decide masks. A pod's own limits can only refuse.
"""

import json
from collections.abc import Hashable
from dataclasses import replace

from replique.core.constraints import JsonSchema
from replique.errors import GrammarError
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.rule import Symbol
from replique.grammar_service.compiler.schema.document import (
    Document,
    Node,
    SchemaError,
    Unsatisfiable,
)
from replique.grammar_service.compiler.schema.notations import builder_for
from replique.grammar_service.compiler.schema.relaxer import TOO_COSTLY, Relaxer
from replique.grammar_service.compiler.work import LimitExceeded, Meter

_MAX_ATTEMPT_WORK = 90_000
_MIN_ATTEMPT_WORK = 2_000
_FAILED_WORK = 200_000
"""For all the failed attempts of one request. Each may take half of what is left."""
_RESERVED_WORK = 20_000
"""The part of that which is kept for attempts of the smallest size."""
_DOCUMENT_WORK = 32
_MAX_ALTERNATIVES = 1024
_MAX_SINGLE_KEYWORDS = 3
"""Costly keywords to skip one at a time, before all of their kinds are skipped together."""

_MAX_WARNINGS = 1000
_MAX_PATH = 500

_SPLITTING = ("oneOf", "if", "not", "dependencies", "dependentRequired", "dependentSchemas")
_COSTLY = (*_SPLITTING, "contains", "uniqueItems")
_CONTRADICTS = "no value satisfies it together with the keywords beside it"
# The order in which contradictory keywords are tried. Others come at 0.
_RANKS = {"format": -3, "pattern": -2, "additionalProperties": -1}
_RANKS |= {"required": 1, "properties": 2, "type": 3}


class SchemaCompiler:
    def __init__(self, factory: RuleFactory) -> None:
        self.factory = factory
        self.warnings: dict[str, None] = {}
        self.spare_work = _FAILED_WORK
        self._costly_lexemes: set[Hashable] = set()

    def compile(self, schema: JsonSchema) -> Symbol:
        factory = self.factory
        factory.meter.spend(_DOCUMENT_WORK)
        document = Document(schema.source, schema.field, factory.scope.limits, factory.meter)
        relaxer = Relaxer(schema.relax, self._costly_lexemes)
        try:
            if not schema.relax:
                return builder_for(schema, document, factory, relaxer).build()
            symbol = _Attempts(self, schema, document, relaxer).run()
            self._warn(relaxer.warnings)
            return symbol
        except SchemaError as error:
            error.__traceback__ = error.__context__ = None  # Their frames refer back to it.
            raise GrammarError(error.node.path(), error.reason) from None
        finally:
            document.root.release()

    def _warn(self, reasons: dict[Node, str]) -> None:
        for node, reason in reasons.items():
            if len(self.warnings) == _MAX_WARNINGS:
                self.warnings[f"{node.path():.{_MAX_PATH}}: this and more are not enforced"] = None
            elif len(self.warnings) < _MAX_WARNINGS:
                self.warnings[f"{node.path():.{_MAX_PATH}}: is not enforced ({reason:.300})"] = None


class _Attempts:
    def __init__(
        self, owner: SchemaCompiler, schema: JsonSchema, document: Document, relaxer: Relaxer
    ) -> None:
        self._owner = owner
        self._schema = schema
        self._document = document
        self._relaxer = relaxer
        self._limits = limits = document.limits
        document.limits = replace(limits, alternatives=min(limits.alternatives, _MAX_ALTERNATIVES))
        self._single_keywords = 0
        self._whole_warning: dict[Node, str] = {}

    def run(self) -> Symbol:
        result = self._attempt()
        while isinstance(result, SchemaError):
            if isinstance(result, Unsatisfiable):
                result = self._skip_contradiction(result)
            else:
                self._skip_costly(result)
                result = self._attempt()
        return result

    def _attempt(self) -> Symbol | SchemaError:
        """Returns an error if skipping some keyword might mend it, and raises any other."""
        owner, factory, limits = self._owner, self._owner.factory, self._limits
        share = (owner.spare_work - _RESERVED_WORK) // 2
        work = min(max(share, _MIN_ATTEMPT_WORK), _MAX_ATTEMPT_WORK)
        meter = self._document.meter = Meter("compile_work", min(work, limits.compile_work))
        self._relaxer.warnings = dict(self._whole_warning)
        try:
            with factory.attempt(meter):
                try:
                    builder = builder_for(self._schema, self._document, factory, self._relaxer)
                    symbol = builder.build()
                except LimitExceeded as error:
                    self._document.root.refuse(error)
        except SchemaError as error:
            is_our_budget = {
                "compile_work": limits.compile_work >= work,
                "alternatives": limits.alternatives >= _MAX_ALTERNATIVES,
            }
            # A cached lexeme is charged at once, and so may overshoot.
            owner.spare_work -= min(meter.spent, work) + 1
            if not is_our_budget.get(error.limit, isinstance(error, Unsatisfiable)):
                raise
            if owner.spare_work < 0:
                error.node.refuse("too many schemas in this request are too costly; simplify some")
            error.__context__ = None  # Tracebacks would make a cycle with the caller's frame.
            return error.with_traceback(None)
        factory.meter.spend(meter.spent)
        return symbol

    def _skip_costly(self, error: SchemaError) -> None:
        """Skip the keyword at fault; failing that, every costly one; failing that, all."""
        relaxer = self._relaxer
        if error.lexeme is not None and error.lexeme not in relaxer.costly_lexemes:
            relaxer.costly_lexemes.add(error.lexeme)
            return
        outermost_first = [node for node in error.suspects[::-1] if node not in relaxer.skipped]
        culprits = [node for node in outermost_first if node.key in _COSTLY]
        culprits += [node for node in outermost_first if node.key == "anyOf"]
        if culprits and self._single_keywords < _MAX_SINGLE_KEYWORDS:
            self._single_keywords += 1
            relaxer.skipped[culprits[0]] = TOO_COSTLY
        elif not relaxer.skipped_names:
            relaxer.skipped_names = dict.fromkeys((*_COSTLY, "pattern", "format"), TOO_COSTLY)
        else:
            self._keep_only_type(error)

    def _skip_contradiction(self, error: Unsatisfiable) -> Symbol | SchemaError:
        """Find one keyword without which the value at fault has a solution."""
        skipped = self._relaxer.skipped
        suspects = self._skippable(error.suspects)
        for keyword in sorted(suspects, key=lambda node: _RANKS.get(str(node.key), 0)):
            skipped[keyword] = _CONTRADICTS
            result = self._attempt()
            if not (isinstance(result, Unsatisfiable) and result.node is error.node):
                return result
            del skipped[keyword]
        skipped |= dict.fromkeys(suspects, _CONTRADICTS)
        if not suspects:
            self._keep_only_type(error)
        return self._attempt()

    def _keep_only_type(self, error: SchemaError) -> None:
        root, old = self._document.root, self._document
        if self._whole_warning or not (isinstance(root.value, dict) and root.has("type")):
            raise error
        source = json.dumps({"type": root.value["type"]})
        meter = self._owner.factory.meter  # The last attempt's may have run out.
        self._document = Document(source, self._schema.field, old.limits, meter)
        self._whole_warning = {root: TOO_COSTLY if error.limit else error.reason}

    def _skippable(self, keywords: list[Node]) -> list[Node]:
        """The root keeps its type: whoever reads the output depends on it."""
        return [
            node
            for node in keywords
            if node not in self._relaxer.skipped
            and not (node.key == "type" and node.parent is self._document.root)
        ]
