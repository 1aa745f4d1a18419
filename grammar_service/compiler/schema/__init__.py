"""JSON Schema, reduced to rules: document, then shapes (by keywords and reader), then builder."""
