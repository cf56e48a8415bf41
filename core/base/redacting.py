"""Finds the secrets among a user's settings, so that they are never stored or shown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<secret>"

# These match a name in snake case, less an ending such as `_id`.
_NAME_ENDING = re.compile(r"(_(id|value|header|str|string|text|json|b64|url)|_?\d+)+$")
_PASSWORD = re.compile(r"pass_?(word|wd|phrase|code)s?$|(^|_)(pwd|pw|pin)$|^((db|user)_)?pass$")
_SECRET = re.compile(
    r"(secret|credential|cookie|webhook|authori[sz]ation)s?$|^token$"
    r"|(^|_)(o?auth|creds|dsn|bearer|jwt|login|sig|signature)$"
    r"|(api|access|auth|bearer|client|licen[cs]e|private|refresh|secret|session)_?(key|token)s?$"
)
# Such a name may also say which entry of a dict or a vocabulary is meant.
_KEY = re.compile(r"(^|_)key$|token$")
_ENTRY = re.compile(
    r"(^|_)(obs|observation|action|reward|cost|goal|info|state|image|mask|eos|bos|pad|stop)_"
)
_WORD = re.compile(r"[a-z_]{1,20}")

# In any text, the last group of each is a secret.
_SECRET_PARTS = [
    re.compile(pattern)
    for pattern in (
        r"(://[^\s/:@]*:)(?!\d+/)([^\s]+)(?=@)",
        r"(\bhttps?://)([^\s/:@]+)(?=@)",
        r"(^[\w.-]+:)([^\s/]+)(?=@[\w-]+[.:][\w.-]+)",
        r"(\bBearer )([\w.~+/=-]{6,})",
        r"(?s)()(-----BEGIN [A-Z ]*PRIVATE KEY.*)",
        r"(?<![\w-])()((?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox.-)[\w-]{8,})",
        r"()(\bAKIA[A-Z0-9]{16}\b|\bhf_[A-Za-z]{30,}|\beyJ[\w-]+\.[\w-]+\.[\w-]+)",
        # A long run of both cases, with digits here and there.
        r"(?<![A-Za-z0-9])()(?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z])(?=(?:[A-Za-z]*\d+[A-Za-z]){3})"
        r"([A-Za-z0-9]{24,})",
    )
]
_ASSIGNMENT = re.compile(
    r"""(?P<before>(?<![\w-])(?P<name>[\w-]+)(?:=|['"]: ?))(?=(?P<quote>['"]?))"""
    r"""(?P<value>'[^']*'|"[^"]*"|[^\s&;,'"(){}\[\]]+)"""
)
# A word, a size such as 8x8, or an environment's id.
_PLAIN = re.compile(r"[A-Za-z][a-z_ ]{0,15}|[\w.-]{0,6}|[\w/-]+-v\d+")


def without_secrets(value: Any) -> Any:
    """A copy of a value in which each secret is the text `<secret>`, to store or to show.

    It looks into dicts, lists and tuples. A secret is whatever has a name such as `api_key`,
    `password` or `token`, the credentials in a URL, and text of the form of a well-known key.
    """
    if isinstance(value, Mapping):
        return {k: _hidden(v) if is_secret(k, v) else without_secrets(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(without_secrets, value))
        # A name with its value, as in a list of HTTP headers.
        if len(value) == 2 and not is_plain(value[1]) and is_secret(*value):
            items[1] = HIDDEN
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str):
        return value
    text = value
    for pattern in _SECRET_PARTS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return _ASSIGNMENT.sub(_without_assigned_secret, text)


def _hidden(value: Any) -> Any:
    """A dict or a list keeps its form, so that it still fits its config key."""
    if isinstance(value, Mapping):
        return {key: _hidden(item) for key, item in value.items()}
    return list(map(_hidden, value)) if isinstance(value, list | tuple) else HIDDEN


def _without_assigned_secret(found: re.Match[str]) -> str:
    quote, value = found["quote"], found["value"].strip("'\"")
    is_number = not quote and value.isdecimal()
    if value not in ("None", "True", "False") and is_secret(
        found["name"], int(value[:20]) if is_number else value
    ):
        return f"{found['before']}{quote}{HIDDEN}{quote}"
    # It may be a URL with a query.
    return f"{found['before']}{_ASSIGNMENT.sub(_without_assigned_secret, found['value'])}"


def is_secret(name: Any, value: Any) -> bool:
    """Whether a value is secret as a whole, to judge by the name that it has."""
    if isinstance(value, list | tuple | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return any(is_secret(name, item) for item in items)
    if not isinstance(value, str | bytes | int) or not value:
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name).rpartition(".")[2]).lower()
    words = _NAME_ENDING.sub("", words)
    if isinstance(value, int):
        return value >= 1000 and bool(_PASSWORD.search(words) or _SECRET.search(words))
    if _PASSWORD.search(words) or _SECRET.search(words):
        return True
    is_entry = _ENTRY.search(words) or _WORD.fullmatch(str(value))
    return bool(_KEY.search(words)) and not is_entry


def is_plain(value: Any) -> bool:
    """Whether a value that has no telling name is too simple to be taken for a secret."""
    return not isinstance(value, str | bytes) or bool(_PLAIN.fullmatch(str(value)))


def hidden_keys(values: Mapping[str, Any]) -> Iterator[str]:
    """The keys whose values have lost a secret."""
    return (key for key, value in values.items() if HIDDEN in repr(value))
