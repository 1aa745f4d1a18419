"""The values of `format`, as patterns written from their RFCs."""

import unicodedata
from typing import NamedTuple


class Format(NamedTuple):
    pattern: str
    """A subset: strings that every validator accepts."""
    superset: str
    """Every string that some validator might accept. It is used where the format must fail."""
    max_length: int | None = None


_HEX = "[0-9A-Fa-f]"

_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
# No leap seconds, which most parsers refuse.
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,12}})?(?:[Zz]|[+-]{_CLOCK})"

_COUNT = "[0-9]{1,12}"
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"(?:{_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = [*(f"(?:{_GROUP}:){{{count}}}{_LAST_TWO}" for count in range(5, -1, -1)), _GROUP, ""]
_IPV6 = "|".join(
    [f"(?:{_GROUP}:){{6}}{_LAST_TWO}"]
    + [
        (f"(?:(?:{_GROUP}:){{0,{before - 1}}}{_GROUP})?" if before else "") + f"::{after}"
        for before, after in enumerate(_AFTER_GAP)
    ]
)

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_WORD = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"


_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_PLANES = "".join(f"{chr(plane << 16)}-{chr(plane << 16 | 0xFFFD)}" for plane in range(1, 14))
_UCS = f"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef{_PLANES}\U000e1000-\U000efffd"
"""RFC 3987's `ucschar`: the characters that an IRI has beyond a URI's."""


def _uri(more: str, is_reference: bool) -> str:
    """RFC 3986, with `more` characters wherever a letter may stand."""

    def character(extra: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={more}{extra}-]|%{_HEX}{{2}})"

    host = rf"(?:\[(?:{_IPV6})\]|{character('')}*)"
    path = f"{character(':@/')}*"
    network = f"//(?:{character(':')}*@)?{host}(?::[0-9]{{0,5}})?(?:/{path})?"
    rootless = f"{character(':@')}{path}"
    rooted = f"/(?:{rootless})?"
    tail = rf"(?:\?{character(':@/?')}*)?(?:#{character(':@/?')}*)?"
    if not is_reference:
        return f"{_SCHEME}(?:{network}|{rooted}|{rootless})?{tail}"
    relative = f"{character('@')}+(?:/{path})?"
    return f"(?:(?:{_SCHEME})?(?:{network}|{rooted})?|{_SCHEME}{rootless}|{relative}){tail}"


def _idn_label(letters: str, longest: int) -> str:
    """IDNA forbids a hyphen at either end, and two of them as the third and fourth characters."""
    letter, inner = f"[a-z0-9{letters}]", f"[a-z0-9{letters}-]"
    start = f"{inner}(?:{letter}{inner}|-{letter})"
    return f"{letter}(?:{inner}{{0,2}}{letter}|{start}{inner}{{0,{longest - 5}}}{letter})?"


# Letters that IDNA 2008 allows anywhere. The lengths keep a label's Punycode to 62 characters.
_LATIN_EXTENDED = "".join(
    letter
    for letter in map(chr, range(0x100, 0x180))
    if letter.islower() and unicodedata.normalize("NFKC", letter).casefold() == letter
)
_ALPHABETS = f"\xdf-\xf6\xf8-\xff{_LATIN_EXTENDED}\u03ac-\u03ce\u0430-\u045f"
_EAST_ASIAN = "\u3041-\u3096\u30a1-\u30fa\u30fc\u4e00-\u9fa5\uac00-\ud7a3"
_IDN_LABEL = "(?:{})".format(
    "|".join([_idn_label("A-Z", 62), _idn_label(_ALPHABETS, 14), _idn_label(_EAST_ASIAN, 9)])
)
_IDN_ATOM = f"[{_ALPHABETS}{_EAST_ASIAN}{_ATOM[1:]}"

_POINTER = "(?:/(?:[^/~]|~[01])*)*"

_VARIABLE_PART = "[A-Za-z0-9_]+"
_VARIABLE = rf"{_VARIABLE_PART}(?:\.{_VARIABLE_PART})*(?::[1-9][0-9]{{0,2}}|\*)?"
_TEMPLATE_TEXT = rf"[!#$&(-;=?-\[\]_a-z~{_UCS}]|%{_HEX}{{2}}"
_TEMPLATE = rf"(?:{_TEMPLATE_TEXT}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"


def _regex(depth: int) -> str:
    """Patterns that both Python and ECMAScript accept, with groups nested `depth` deep at most."""
    escape = r"\\(?:[dDsSwWfnrtv^$\\.*+?()\[\]{}|/]|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4})"
    spans = "0-[0-9]|[0-9]-9|A-[A-Z]|[A-Z]-Z|a-[a-z]|[a-z]-z"  # Sure to run forwards.
    members = rf"\[\^?(?:{spans}|[^\\\[\]^-]|\\-|{escape})+-?\]"
    counts = "|".join(f"{digit},[{digit}-9]" for digit in range(10))
    counts += "|[0-9],[1-9][0-9]{1,3}|[1-9][0-9],[1-9][0-9]{2,3}|[0-9]{1,4},?"
    quantifier = rf"(?:(?:[*+?]|\{{(?:{counts})\}})\??)?"
    atom = rf"[^\\^$*+?()\[\]{{}}|]|{escape}|{members}"
    plain = pattern = rf"(?:(?:{atom}){quantifier}|[|^$]|\\[bB])"
    for _ in range(depth):
        pattern = rf"(?:{plain}|\((?:\?:)?{pattern}*\){quantifier}|\(\?[=!]{plain}*\))"
    return f"{pattern}*"


def _whole(pattern: str) -> str:
    return f"^(?:{pattern})$"


FORMATS = {
    "date": Format(_whole(_DATE), r"^\d{4}-\d\d-\d\d$"),
    "time": Format(_whole(_TIME), r"^\d\d:\d\d:\d\d"),
    "date-time": Format(_whole(f"{_DATE}[Tt]{_TIME}"), r"^\d{4}-\d\d-\d\d[Tt\s]\d\d:"),
    "duration": Format(_whole(f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)"), "^[+-]?[Pp]"),
    "email": Format(_whole(rf"{_ATOM}(?:\.{_ATOM})*@{_WORD}(?:\.{_WORD})+"), "@"),
    "hostname": Format(_whole(rf"{_LABEL}(?:\.{_LABEL})*"), r"^[\w.-]+$", max_length=253),
    "ipv4": Format(_whole(_IPV4), r"^\d+\.\d+\.\d+\.\d+$"),
    "ipv6": Format(_whole(_IPV6), "^[0-9A-Fa-f]*:[0-9A-Fa-f]*:"),
    "uri": Format(_whole(_uri("", is_reference=False)), f"^{_SCHEME}"),
    "uri-reference": Format(_whole(_uri("", is_reference=True)), "^[^ ]*$"),
    "iri": Format(_whole(_uri(_UCS, is_reference=False)), f"^{_SCHEME}"),
    "iri-reference": Format(_whole(_uri(_UCS, is_reference=True)), "^[^ ]*$"),
    "uri-template": Format(_whole(_TEMPLATE), ""),
    "idn-hostname": Format(_whole(rf"{_IDN_LABEL}(?:\.{_IDN_LABEL}){{0,3}}"), "^[^ ]+$"),
    "idn-email": Format(
        _whole(rf"{_IDN_ATOM}(?:\.{_IDN_ATOM})*@{_IDN_LABEL}(?:\.{_IDN_LABEL}){{1,3}}"), "@"
    ),
    "json-pointer": Format(_whole(_POINTER), "^(?:/|$)"),
    # Python's jsonschema takes any 0 before another digit for a leading zero.
    "relative-json-pointer": Format(_whole(f"(?:0|[1-9]{{1,8}}0?)(?:#|{_POINTER})"), r"^\d"),
    "regex": Format(_whole(_regex(depth=3)), ""),
    "uuid": Format(_whole(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"), "^.{8}-.{4}-.{4}-"),
}
"""Every format of the specification. Any other name is an annotation."""
