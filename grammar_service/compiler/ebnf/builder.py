"""Compiles the source of a grammar to a symbol."""

from replique.core.constraints import Ebnf
from replique.grammar_service.compiler.ebnf.bnf import Lowering
from replique.grammar_service.compiler.ebnf.corners import LeftCorners
from replique.grammar_service.compiler.ebnf.expressions import Definitions, SourceError
from replique.grammar_service.compiler.ebnf.factory import TerminalFactory
from replique.grammar_service.compiler.ebnf.gbnf import GbnfReader, is_gbnf
from replique.grammar_service.compiler.ebnf.job import Tables
from replique.grammar_service.compiler.ebnf.lark_names import Resolver
from replique.grammar_service.compiler.ebnf.lark_syntax import LarkReader
from replique.grammar_service.compiler.ebnf.lexer import Lexer
from replique.grammar_service.compiler.ebnf.patterns import check_length
from replique.grammar_service.compiler.ebnf.reader import line_and_column
from replique.grammar_service.compiler.ebnf.rule import ContextFree
from replique.grammar_service.compiler.ebnf.stacks import Stacks
from replique.grammar_service.compiler.ebnf.tagged import WithoutTag
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.rule import Concatenation, Symbol, Terminal
from replique.grammar_service.compiler.tokens.encoding import CANONICAL, ESCAPED, RAW
from replique.grammar_service.compiler.work import Meter, Refusal

_NO_TEXT = "matches no text that this vocabulary can write"
_STEP_BYTES = 60

# Sets of bytes, as bits.
_ANY_BYTE = (1 << 256) - 1
_NOT_TEXT = _ANY_BYTE >> 0xF5 << 0xF5
_QUOTE = 1 << ord('"')


def build_grammar(constraint: Ebnf, factory: RuleFactory, is_last: bool) -> Symbol:
    """`is_last` says that only control tokens and end tokens can follow it."""
    source, is_quoted = constraint.source.removeprefix("\ufeff"), constraint.as_json_string
    if is_quoted and not factory.lexicon.can_write_json:
        raise Refusal("this vocabulary cannot write JSON")
    before = factory.meter.spent
    try:
        definitions = _read(source, factory.meter, factory.lexicon.limits.depth)
        symbol = _build(definitions, factory, constraint, is_last and not is_quoted)
    except SourceError as error:
        raise Refusal(f"{line_and_column(source, error.offset)}: {error}") from None
    factory.size += _STEP_BYTES * (factory.meter.spent - before)
    factory.compute_min_lengths()
    return symbol


def _read(source: str, meter: Meter, max_depth: int) -> Definitions:
    if is_gbnf(source):
        return GbnfReader(source, meter, max_depth).read()
    return Resolver(LarkReader(source, meter, max_depth).read(), meter, max_depth).resolve()


def _build(
    definitions: Definitions, factory: RuleFactory, constraint: Ebnf, is_last: bool
) -> Symbol:
    is_quoted, tag = constraint.as_json_string, constraint.closing_tag.encode()
    meter, make = factory.meter, TerminalFactory(factory, ESCAPED if is_quoted else RAW)
    quotes = [Terminal(factory.lexicon.quote)] if is_quoted else []
    bnf = Lowering(definitions, make).lower()
    whole = bnf.terminals.get(bnf.start)
    if whole and not definitions.ignored and not tag and not make.words(whole):
        # The grammar is regular, so it needs no parser. A JSON string reads its own last quote.
        lexeme = factory.lexeme(make.spec(whole, CANONICAL if is_quoted else RAW, None, is_last))
        if (position := lexeme.begin()) is None:
            raise Refusal(_NO_TEXT)
        return factory.make(Concatenation, [*quotes, Terminal((lexeme, position))])

    lexer = Lexer(make, bnf.terminals, definitions.ignored)
    corners = LeftCorners(bnf, lexer.lengths, lexer.nullable, meter)
    if corners.start is None:
        raise Refusal(f"{_NO_TEXT}; see that each recursive rule has a way to end")
    check_length(corners.start.distance)
    stacks = Stacks(factory.lexicon.limits.mask_work)
    followed_by = _QUOTE if is_quoted else _NOT_TEXT if is_last else _ANY_BYTE
    tables = Tables(factory.lexicon.scope(), lexer, corners, stacks, followed_by)
    rule = factory.make(ContextFree, tables, stacks.whole(corners.start, meter))
    if is_quoted:
        return factory.make(Concatenation, [*quotes, rule, *quotes])
    return factory.make(WithoutTag, rule, tag) if tag else rule
