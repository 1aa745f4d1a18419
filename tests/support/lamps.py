"""One small task for every client: a structured answer, and a tool with a result to read back."""

from typing import Literal

from pydantic import BaseModel

QUESTION = "Is the lamp in the hall on?"
READING = "The lamp is on."


class Lamp(BaseModel):
    """A lamp and its state."""

    room: Literal["hall", "porch"]
    lit: bool


def lamp_reader():
    """A tool function, and the list of rooms that it is asked about."""
    rooms = []

    def read_lamp(room: Literal["hall", "porch"]) -> str:
        """Tell whether a room's lamp is on."""
        rooms.append(room)
        return READING

    return read_lamp, rooms
