"""Prompt lookup decoding: what followed the last occurrence of a sequence's ending."""

from array import array

_NGRAM_SIZES = (4, 3, 2)
_SEARCH_WINDOW = 16384


def continue_ngram(history: "array[int]", length: int) -> tuple[int, ...]:
    tokens = history[-_SEARCH_WINDOW:]
    text, width = tokens.tobytes(), tokens.itemsize
    for size in _NGRAM_SIZES:
        ending = text[-size * width :]
        found = text.rfind(ending, 0, len(text) - width)
        while found > 0 and found % width:  # The bytes matched across token boundaries.
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found >= 0:
            following = tokens[found // width + size :][:length]
            # If that runs into the end, the text is in a loop of this period.
            return tuple((following * length)[:length])
    return ()
