"""The formats that are enforced, as patterns written from their RFCs."""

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


def _uri_character(extra: str) -> str:
    return f"(?:[A-Za-z0-9._~!$&'()*+,;={extra}-]|%{_HEX}{{2}})"


_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_HOST = rf"(?:\[(?:{_IPV6})\]|{_uri_character('')}*)"
_PATH = f"{_uri_character(':@/')}*"
_NETWORK = f"//(?:{_uri_character(':')}*@)?{_HOST}(?::[0-9]{{0,5}})?(?:/{_PATH})?"
_ROOTED = f"/(?:{_uri_character(':@')}{_PATH})?"
_TAIL = rf"(?:\?{_uri_character(':@/?')}*)?(?:#{_uri_character(':@/?')}*)?"
_ROOTLESS = f"{_uri_character(':@')}{_PATH}"
_RELATIVE = f"{_uri_character('@')}+(?:/{_PATH})?"


def _whole(pattern: str) -> str:
    return f"^(?:{pattern})$"


ENFORCED = {
    "date": Format(_whole(_DATE), r"^\d{4}-\d\d-\d\d$"),
    "time": Format(_whole(_TIME), r"^\d\d:\d\d:\d\d"),
    "date-time": Format(_whole(f"{_DATE}[Tt]{_TIME}"), r"^\d{4}-\d\d-\d\d[Tt\s]\d\d:"),
    "duration": Format(_whole(f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)"), "^[+-]?[Pp]"),
    "email": Format(_whole(rf"{_ATOM}(?:\.{_ATOM})*@{_WORD}(?:\.{_WORD})+"), "@"),
    "hostname": Format(_whole(rf"{_LABEL}(?:\.{_LABEL})*"), r"^[\w.-]+$", max_length=253),
    "ipv4": Format(_whole(_IPV4), r"^\d+\.\d+\.\d+\.\d+$"),
    "ipv6": Format(_whole(_IPV6), "^[0-9A-Fa-f]*:[0-9A-Fa-f]*:"),
    "uri": Format(_whole(f"{_SCHEME}(?:{_NETWORK}|{_ROOTED}|{_ROOTLESS})?{_TAIL}"), f"^{_SCHEME}"),
    "uri-reference": Format(
        _whole(
            f"(?:(?:{_SCHEME})?(?:{_NETWORK}|{_ROOTED})?|{_SCHEME}{_ROOTLESS}|{_RELATIVE}){_TAIL}"
        ),
        "^[^ ]*$",
    ),
    "uuid": Format(_whole(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"), "^.{8}-.{4}-.{4}-"),
}

REFUSED = frozenset(
    [
        "idn-email",
        "idn-hostname",
        "iri",
        "iri-reference",
        "json-pointer",
        "regex",
        "relative-json-pointer",
        "uri-template",
    ]
)
"""The specification's other formats. A name that it does not define is an annotation."""
