"""vLLM's `--config` file: a YAML mapping from flags' names to their values."""

import re
from pathlib import Path
from typing import Any

import yaml

from replique.errors import StartupError

_NULL_TAG = "tag:yaml.org,2002:null"
_TYPED_TAGS = ("tag:yaml.org,2002:bool", _NULL_TAG)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Reads 1e6 as a number, as YAML 1.2 and JSON do. PyYAML takes it for a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789"
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)  # As in JSON.


def read_config_file(path: str) -> list[tuple[str, Any]]:
    """Each name with its value, in order and with any repeats."""
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is None or root.tag == _NULL_TAG:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError("this is not a mapping; write one `name: value` on each line.")
        loader.flatten_mapping(root)
        entries = []
        for key, node in root.value:
            name = str(_value(loader, key))
            is_json = "." in name  # One key of a JSON flag, where 4.0 must stay a number.
            value = loader.construct_object(node, deep=True) if is_json else _value(loader, node)
            entries.append((name, value))
        return entries
    except OSError as error:
        raise StartupError(f"cannot be read ({error.strerror}); check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "this"
        raise StartupError(f"{line} is not valid YAML ({error.problem}); correct it.") from error
    except yaml.YAMLError as error:
        raise StartupError("this is not UTF-8 text; save it as UTF-8.") from error


def _value(loader: _Loader, node: yaml.Node) -> Any:
    """A flag parses its own text. YAML would read revision 0123 as 83, and the name 3.10 as 3.1."""
    if isinstance(node, yaml.ScalarNode) and node.tag not in _TYPED_TAGS:
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    return loader.construct_object(node, deep=True)
