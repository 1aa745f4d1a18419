import random

from replique.text.stops import StopScanner


def brute_force(text, strings):
    for end in range(1, len(text) + 1):
        if found := [string for string in strings if text[:end].endswith(string)]:
            longest = max(found, key=len)
            return text[: end - len(longest)], longest
    return text, None


def test_text_is_cut_at_the_first_string_however_it_arrives():
    generator = random.Random(0)

    def word(longest):
        return "".join(generator.choices("abc", k=generator.randint(1, longest)))

    for _ in range(3000):
        strings, pieces = [word(5), word(5)], [word(4) for _ in range(5)]
        scanner, released = StopScanner(strings), ""
        for piece in pieces:
            released += scanner.feed(piece)
            if scanner.matched:
                break
        else:
            released += scanner.flush()
        assert (released, scanner.matched) == brute_force("".join(pieces), strings)


def test_only_a_possible_start_is_held_back():
    scanner = StopScanner(["END"])
    assert [scanner.feed(piece) for piece in ["an E", "N", "V E", "x"]] == ["an ", "", "ENV ", "Ex"]


def test_a_string_that_ends_before_the_scanner_is_armed_is_text():
    scanner = StopScanner(["ab", "abcd"])
    assert scanner.feed("ab", armed=False) + scanner.feed("x a", armed=False) == "abx "
    assert (scanner.feed("b"), scanner.matched) == ("", "ab")
