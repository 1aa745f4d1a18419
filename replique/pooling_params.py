"""In place of `vllm.pooling_params`."""

from replique.llm import PoolingParams

__all__ = ["PoolingParams"]
