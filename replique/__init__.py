"""An LLM server whose answer depends on the request alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replique.engine import Engine
    from replique.errors import GrammarError
    from replique.grammar_service.compiler import GrammarCompiler
    from replique.llm import (
        LLM,
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        GuidedDecodingParams,
        PoolingOutput,
        PoolingParams,
        PoolingRequestOutput,
        PromptType,
        RequestOutput,
        SamplingParams,
        StructuredOutputsParams,
        TextPrompt,
        TokensPrompt,
    )

__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Engine",
    "GrammarCompiler",
    "GrammarError",
    "GuidedDecodingParams",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
__version__ = "0.1.0"

# Loaded on first use, so that the gateway and the grammar service never import torch.
_MODULES = {
    **dict.fromkeys(__all__, "replique.llm"),
    "Engine": "replique.engine",
    "GrammarCompiler": "replique.grammar_service.compiler",
    "GrammarError": "replique.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'replique' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
