"""What the server and `Engine` share: text and options in, text and tool calls out."""

from replique.frontend.chat import Chat
from replique.frontend.completion import Completion, Delta
from replique.frontend.config import FrontendConfig
from replique.frontend.frontend import Frontend
from replique.frontend.generation import Generation
from replique.frontend.options import LogprobOptions, Options

__all__ = [
    "Chat",
    "Completion",
    "Delta",
    "Frontend",
    "FrontendConfig",
    "Generation",
    "LogprobOptions",
    "Options",
]
