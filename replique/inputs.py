"""In place of `vllm.inputs`."""

from replique.llm import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
