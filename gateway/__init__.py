"""The HTTP service: OpenAI's API in front of a pool of workers."""
