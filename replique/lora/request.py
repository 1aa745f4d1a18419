"""In place of `vllm.lora.request`."""

from replique.llm import LoRARequest

__all__ = ["LoRARequest"]
