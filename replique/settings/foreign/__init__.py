"""vLLM's and SGLang's flags that have no counterpart here.

One that could not change a reply is accepted, with a line that says why it has no effect. One that
asks for something missing is refused, since ignoring it would serve something else.
"""

from replique.settings.foreign.flag import ForeignFlag
from replique.settings.foreign.harmless import HARMLESS_FLAGS
from replique.settings.foreign.unsupported import UNSUPPORTED_FLAGS

__all__ = ["FOREIGN_FLAGS", "NESTED_ALIASES", "ForeignFlag"]

FOREIGN_FLAGS = (*HARMLESS_FLAGS, *UNSUPPORTED_FLAGS)

NESTED_ALIASES = {
    "--attention-config.backend": "--attention-backend",
    "--reasoning-config.reasoning_parser": "--reasoning-parser",
    "--structured-outputs-config.reasoning_parser": "--reasoning-parser",
    "--structured-outputs-config.reasoning_parser_plugin": "--reasoning-parser-plugin",
    "--speculative-config.method": "--spec-method",
    "--speculative-config.model": "--spec-model",
    "--speculative-config.revision": "--spec-revision",
    "--speculative-config.num_speculative_tokens": "--spec-tokens",
}
"""Keys of vLLM's JSON flags that mean the same as another flag."""
