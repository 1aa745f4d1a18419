"""Reply formats: how each model family writes its reasoning, its answer and its tool calls.

A format gives the grammar that holds a model to it, and a parser that splits the output into
ordered parts. docs/extending.md says how to add one.
"""
