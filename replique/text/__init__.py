"""Between text and token ids: tokenizer, chat templates, detokeniser, stop strings, tool calls."""
