"""URLs as users give them: those that name a file, and keeping the passwords in the others out of messages."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

_HIDDEN = "***"
_URL = re.compile(r"(?<![\w+.-])(?!file:)([a-z][a-z0-9+.-]*)://(.+)", re.I | re.S)
_SECRET_PROPERTY = re.compile(r"[\w-]*(?:pw|pass|key|token|auth|secret|header|cookie)[\w-]*=(.+)", re.I | re.S)


def file_of_url(text: str) -> Path | None:
    """The path in a file URL; None for any other text."""
    found = re.match("file:(?://(?:localhost(?=/))?)?(.+)", text, re.I | re.S)
    return Path(os.fsdecode(unquote_to_bytes(os.fsencode(found[1])))) if found else None


def public_name(url: str) -> str:
    """What a message may show of a URL: its scheme and host. Any other part can hold a password."""
    scheme, _, rest = url.partition("://")
    authority = re.split("[/?#]", rest)[0]
    # An @ further on may end a password that contains a slash, and then what looks like the host is part of that.
    if "@" in rest[len(authority) :]:
        return f"{scheme}://{_HIDDEN}"
    host = re.match(r"\[[\w:.%]*\]|[\w.-]*", authority.rpartition("@")[2])
    return f"{scheme}://{host[0] if host else ''}"


def without_urls(message: str, arguments: Iterable[str]) -> str:
    """`message`, with the URLs and passwords among a command's `arguments` cut down to what may be shown."""
    for argument in arguments:
        if url := _URL.search(argument):
            for form in (url[0], str(Path(url[0]))):  # taken for a path, a URL loses a slash
                for spelling in (form, repr(form)[1:-1]):
                    message = message.replace(spelling, public_name(url[0]))
        elif setting := _SECRET_PROPERTY.match(argument):
            message = message.replace(argument, argument[: setting.start(1)] + _HIDDEN)
    return message


def without_secrets(message: str, arguments: Iterable[str]) -> str:
    """Another program's `message`, without any word of a URL or of a password among its `arguments`.

    The program may quote them in part or in another form, so each word is looked for by itself.
    """
    secrets = set()
    for argument in arguments:
        if found := _URL.search(argument) or _SECRET_PROPERTY.match(argument):
            secret = found.groups()[-1]
            secrets.update(re.findall(r"\w+", f"{secret} {unquote(secret)}"))
    message = re.sub(r"://\S+", f"://{_HIDDEN}", message)
    return re.sub(r"\w+", lambda word: _HIDDEN if word[0] in secrets else word[0], message)
