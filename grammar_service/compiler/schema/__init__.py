"""JSON Schema, reduced to the shapes of the values it allows and then to frames."""
