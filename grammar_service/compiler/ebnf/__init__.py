"""Context-free grammars in Lark's notation or in GBNF. docs/ebnf.md describes what they mean.

reader, gbnf, lark_syntax, lark_names      the source, read into expressions
recursion, bnf                             expressions, lowered to productions
patterns, runs, factory, terminals, lexer  the terminals, and which may follow which
corners, stacks, job, parse                a generalised left-corner parser
frontiers, search, rule, tagged            its masks, as one rule of the pushdown automaton
"""
