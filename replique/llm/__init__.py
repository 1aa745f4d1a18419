"""vLLM's offline interface, over the same model as `Engine`."""

from replique.llm.inputs import PromptType, TextPrompt, TokensPrompt
from replique.llm.llm import LLM
from replique.llm.outputs import CompletionOutput, Logprob, RequestOutput
from replique.llm.sampling_params import (
    GuidedDecodingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "Logprob",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
