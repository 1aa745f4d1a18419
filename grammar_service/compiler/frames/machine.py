"""What tokens do to one frame, whatever lies beneath it on the stack. Results are remembered."""

from replique.grammar_service.compiler.frames.rule import FRAME_BYTES, Frame, Frames
from replique.grammar_service.compiler.tokens.sets import Piece
from replique.grammar_service.compiler.tokens.trie import Nodes, pack, unpack
from replique.grammar_service.compiler.work import PastLimit, checkpoint

Scan = tuple[tuple[Piece, ...], Nodes, Nodes]
"""The tokens that fit a frame, as large pieces and as loose nodes, and the frontier past it."""

Feed = tuple[tuple[Frames, ...], tuple[bytes, ...]]
"""What may stand in a frame's place after some text; and what may be left of it past the end."""

LOOSE_BYTES = 128
"""A larger piece is shared rather than copied."""


def scan(frame: Frame, frontier: Nodes) -> Scan:
    rule, place = frame
    key = rule.serial, place, frontier
    if (known := rule.memo.get(key)) is not None:
        return known
    if (simpler := rule.simplify(place)) is not place:
        return scan((rule, simpler), frontier)
    checkpoint()
    pieces, onward = rule.scan(place, frontier)
    large: tuple[Piece, ...] = ()
    loose, exits = b"", []
    for piece in pieces:
        if isinstance(piece, bytes) and len(piece) <= LOOSE_BYTES:
            loose += piece
        else:
            large += (piece,)
    for frames, nodes in onward:
        for inner in frames:
            more, some, nodes = scan(inner, nodes)
            large += more
            loose += some
            if not nodes:
                break
        else:
            exits.append(nodes)
    if len(onward) > 2:
        large, loose = tuple(dict.fromkeys(large)), join([loose, b""])
    past = join(exits)
    rule.memo.put(key, result := (large, loose, past), len(loose), (*large, past, frontier))
    return result


def remembered(frame: Frame, frontier: Nodes) -> Scan | None:
    return frame[0].memo.get((frame[0].serial, frame[1], frontier))


def join(frontiers: list[Nodes]) -> Nodes:
    if len(frontiers) < 2:
        return frontiers[0] if frontiers else b""
    return pack(sorted(set(unpack(b"".join(frontiers)))))


def feed(frame: Frame, text: bytes) -> Feed:
    rule, place = frame
    key = text, place, rule.serial
    if rule.remembers_feeds and (known := rule.memo.get(key)) is not None:
        return known
    stays: list[Frames] = []
    rests: list[bytes] = []
    for frames, rest in rule.feed(place, text):
        if rest:
            _feed_each(frames, rest, stays, rests)
            if len(stays) > (most := rule.scope.limits.mask_work) // 16:
                raise PastLimit("one token can be read in too many ways", "mask_work", most)
        elif frames:
            stays.append(frames)
        else:
            rests.append(rest)
    if len(stays) + len(rests) > 2:
        checkpoint()
        result = tuple(dict.fromkeys(stays)), tuple(dict.fromkeys(rests))
    else:
        result = tuple(stays), tuple(rests)
    # A place that only counts further is not worth remembering: it never comes again.
    if rule.remembers_feeds and rule.simplify(place) is place:
        rule.memo.put(key, result, FRAME_BYTES * sum(map(len, stays)))
    return result


def _feed_each(frames: Frames, text: bytes, stays: list[Frames], rests: list[bytes]) -> None:
    for done, frame in enumerate(frames, 1):
        if not text:
            stays.append(frames[done - 1 :])
            return
        inner, left = feed(frame, text)
        for stay in inner:
            stays.append(stay + frames[done:])
        if len(left) != 1:
            for rest in left:
                _feed_each(frames[done:], rest, stays, rests)
            return
        text = left[0]
    rests.append(text)
