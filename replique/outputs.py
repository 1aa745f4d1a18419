"""In place of `vllm.outputs`."""

from replique.llm import CompletionOutput, Logprob, RequestOutput

__all__ = ["CompletionOutput", "Logprob", "RequestOutput"]
