"""The token mask cache: what tokens do to one frame, whatever lies beneath it on the stack.

As in XGrammar, a token that ends inside the frame is context-independent, and its verdict is
cached. A token that runs past the frame's end is context-dependent, and is handed to the frame
beneath as part of a frontier.
"""

from replique.grammar_service.compiler.frames.rule import FRAME_BYTES, Frame, Frames
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes, pack, unpack
from replique.grammar_service.compiler.work import LimitExceeded, checkpoint

Scan = tuple[tuple[TokenSet, ...], Nodes, Nodes]
"""The tokens that end inside a frame (shared sets, and inline nodes), and the frontier past it."""

Feed = tuple[tuple[Frames, ...], tuple[bytes, ...]]
"""After some text: the frames that may replace a frame, and the text left if the frame ends."""

INLINE_BYTES = 128
"""A token set up to this size is copied into a scan. A larger one is shared."""


def scan(frame: Frame, frontier: Nodes) -> Scan:
    rule, position = frame
    key = rule.serial, position, frontier
    if (known := rule.memo.get(key)) is not None:
        return known
    if (simpler := rule.simplify(position)) is not position:
        return scan((rule, simpler), frontier)
    checkpoint()
    token_sets, continuations = rule.scan(position, frontier)
    shared: tuple[TokenSet, ...] = ()
    inline, exits = b"", []
    for token_set in token_sets:
        if isinstance(token_set, bytes) and len(token_set) <= INLINE_BYTES:
            inline += token_set
        else:
            shared += (token_set,)
    for frames, nodes in continuations:
        for inner in frames:
            more, some, nodes = scan(inner, nodes)
            shared += more
            inline += some
            if not nodes:
                break
        else:
            exits.append(nodes)
    if len(continuations) > 2:
        shared, inline = tuple(dict.fromkeys(shared)), join([inline, b""])
    past = join(exits)
    rule.memo.put(key, result := (shared, inline, past), len(inline), (*shared, past, frontier))
    return result


def cached_scan(frame: Frame, frontier: Nodes) -> Scan | None:
    return frame[0].memo.get((frame[0].serial, frame[1], frontier))


def join(frontiers: list[Nodes]) -> Nodes:
    if len(frontiers) < 2:
        return frontiers[0] if frontiers else b""
    return pack(sorted(set(unpack(b"".join(frontiers)))))


def feed(frame: Frame, text: bytes) -> Feed:
    rule, position = frame
    key = text, position, rule.serial
    if rule.caches_feeds and (known := rule.memo.get(key)) is not None:
        return known
    successors: list[Frames] = []
    leftovers: list[bytes] = []
    for frames, rest in rule.feed(position, text):
        if rest:
            _feed_each(frames, rest, successors, leftovers)
            if len(successors) > (limit := rule.scope.limits.mask_work) // 16:
                raise LimitExceeded("one token can be read in too many ways", "mask_work", limit)
        elif frames:
            successors.append(frames)
        else:
            leftovers.append(rest)
    if len(successors) + len(leftovers) > 2:
        checkpoint()
        result = tuple(dict.fromkeys(successors)), tuple(dict.fromkeys(leftovers))
    else:
        result = tuple(successors), tuple(leftovers)
    # A position that differs only by a large count never recurs, so it is not cached.
    if rule.caches_feeds and rule.simplify(position) is position:
        rule.memo.put(key, result, FRAME_BYTES * sum(map(len, successors)))
    return result


def _feed_each(
    frames: Frames, text: bytes, successors: list[Frames], leftovers: list[bytes]
) -> None:
    for done, frame in enumerate(frames, 1):
        if not text:
            successors.append(frames[done - 1 :])
            return
        inner, left = feed(frame, text)
        for successor in inner:
            successors.append(successor + frames[done:])
        if len(left) != 1:
            for rest in left:
                _feed_each(frames[done:], rest, successors, leftovers)
            return
        text = left[0]
    leftovers.append(text)
