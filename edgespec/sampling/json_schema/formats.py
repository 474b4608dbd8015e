"""The formats of strings that a grammar enforces, each from its RFC."""

import functools

from edgespec.sampling.json_schema.patterns import Pattern

BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = rf"(\d{{4}}-({DAY})|(\d\d{BY_FOUR}|(00|{BY_FOUR})00)-02-29)"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{CLOCK})"
HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"

HEX = "[0-9a-fA-F]"
BYTE = r"([1-9]?\d|1\d\d|2[0-4]\d|25[0-5])"
IPV4 = rf"{BYTE}(\.{BYTE}){{3}}"
GROUP = f"{HEX}{{1,4}}"
LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
HOSTNAME = rf"{LABEL}(\.{LABEL})*"
ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
QUOTED = r'"([ !#-\[\]-~]|\\[ -~])*"'


def ipv6() -> str:
    """Eight groups, of which :: stands for one or more, and an IPv4 address for the last two."""
    ways = [f"({GROUP}:){{6}}({GROUP}:{GROUP}|{IPV4})"]
    for before in range(8):
        room = 7 - before
        after = [""] + [f"({GROUP}:){{0,{room - 1}}}{GROUP}"] * (room > 0)
        after += [f"({GROUP}:){{0,{room - 2}}}{IPV4}"] * (room > 1)
        ways.append(f"{':'.join([GROUP] * before)}::({'|'.join(after)})")
    return f"({'|'.join(ways)})"


def uri() -> str:
    def text(also: str) -> str:
        return rf"([\w.~!$&'()*+,;={also}-]|%{HEX}{{2}})"

    host = rf"(\[({ipv6()}|v{HEX}+\.{text(':')}+)\]|{text('')}*)"
    path = rf"(//({text(':')}*@)?{host}(:\d*)?(/{text(':@/')}*)?|/?({text(':@')}{text(':@/')}*)?)"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:{path}(\?{text(':@/?')}*)?(#{text(':@/?')}*)?"


FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[tT]{TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({HOURS})?|{HOURS}|\d+W)",
    "email": rf"({ATOM}(\.{ATOM})*|{QUOTED})@({HOSTNAME}|\[({IPV4}|IPv6:{ipv6()})\])",
    "hostname": HOSTNAME,
    "ipv4": IPV4,
    "ipv6": ipv6(),
    "uri": uri(),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
}


@functools.cache
def pattern_of(format: str) -> Pattern:
    return Pattern(f"^({FORMATS[format]})$")
