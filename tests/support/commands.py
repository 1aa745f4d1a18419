"""Parsing command lines without running them."""

import shlex
from importlib import import_module

import pytest

from replique.cli.parser import Parser


def parser_of(command):
    parser = Parser(f"replique {command}", "")
    import_module(f"replique.cli.{command}").add_arguments(parser)
    return parser


def parse(line, command="serve"):
    return parser_of(command).parse(shlex.split(line))


def refusal(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    (sentence,) = capsys.readouterr().err.splitlines()
    return sentence
