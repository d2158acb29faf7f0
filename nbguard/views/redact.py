"""Take home folders and credentials out of text that is about to be made public."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

_HIDDEN = "[removed]"
_SECRET = r"(?:token|secret|passw(?:or)?d|pwd|credential|signature|(?:api|access|private|account)[_-]?key)"
# What comes before a quoted secret. "key: 'label'" is left alone: errors name a dict's key that way.
_NAMED = "|".join(
    [
        rf"{_SECRET}(?:_\w{{1,30}})?['\"]?\]?\s*[=:]",
        r"(?<![a-z])(?:key|auth|pass|pw)(?:['\"]?\]?\s*=|['\"]\s*:)",
        r"login\(",
    ]
)
_OPTION = rf"(?<![\w-])--?(?:[\w-]{{0,30}}{_SECRET}|(?:\w{{1,30}}[_-])?(?:key|auth))"
_HOMES = re.compile(
    r"""(?ix)
    (?: [a-z]: | /mnt/[a-z] ) [\\/]+ (?: Users | Documents\ and\ Settings ) [\\/]+
        (?: [^\\/\n'":]{1,64} (?=[\\/]) | [^\\/\s'"]+ )       # a Windows name may hold spaces
    | (?<![\w.]) / (?: home | Users ) / [^/\s'"]+
    """
)
_CREDENTIALS = (
    (re.compile(r"(?<=://)[^/\s:@]{0,200}:[^/\s]{1,400}@"), _HIDDEN + "@"),
    (re.compile(r"(?i)\b(Bearer|Basic) +[\w.~+/=-]{8,}"), rf"\1 {_HIDDEN}"),
    (re.compile(r"(?i)\b(Authorization\W{1,4}token) +\S+"), rf"\1 {_HIDDEN}"),
    (re.compile(r"(?i)([?&](?:key|sig|auth|code)=)[^\s&'\"]+"), rf"\1{_HIDDEN}"),
    # A long line of source is cut short, and may lose its closing quote.
    (re.compile(rf"(?i)((?:{_NAMED})\s*[rbfu]{{0,2}}(['\"]))(?:(?!\2).)+"), rf"\1{_HIDDEN}"),
    # Unquoted, it could be code such as `token = batch[0]`; a credential has no spaces round its sign.
    (re.compile(rf"(?i)({_SECRET}(?:=|: ))(?![\w.]+[(\[])[\w.~+/%=-]{{6,}}"), rf"\1{_HIDDEN}"),
    # A command's option, in a shell's line or in a list of arguments.
    (re.compile(rf"(?i)({_OPTION}(?:\s+|['\"],\s*)(['\"]))(?:(?!\2).)+"), rf"\1{_HIDDEN}"),
    (re.compile(rf"(?i)({_OPTION}(?:[ \t]+|=))(?!-|\[removed)[^\s'\"]+"), rf"\1{_HIDDEN}"),
    (re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abps]-|AIza)[\w-]{16,}"), _HIDDEN),
    (re.compile(r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]+\.[\w-]*|\b[0-9a-f]{40,}\b"), _HIDDEN),
)
# The addresses of alerts. apprise has hundreds of schemes, so this lists the schemes that are not among them.
_ORDINARY = (
    "https?|s?ftps?|wss?|file|ssh|git|s3[an]?|gcs|gs|az|abfss?|wasbs?|r2|oss|hdfs|dbfs|hf|zip|tar|memory|tcp|udp|"
    "ipc|inproc|unix|env|c10d|etcd|grpcs?|ray|spark|rts?p|rtmp|smb|nfs|sqlite|mysql|postgres(?:ql)?|rediss?|mongodb"
)
_ADDRESSES = (
    (re.compile(rf"(?i)(?<![\w+.-])(?!(?:{_ORDINARY})://)([a-z0-9]{{1,20}}://)[^\s'\"]+"), rf"\1{_HIDDEN}"),
    (re.compile(r"(?i)(\bntfy\.sh/)[^\s'\"]+"), rf"\1{_HIDDEN}"),
    (re.compile(r"(?i)(https?://(?=[^\s'\"]{0,200}hook)[^\s'\"/]+/)[^\s'\"]+"), rf"\1{_HIDDEN}"),  # a webhook
    (re.compile(r"(NBGUARD_NOTIFY['\"]?\]?\s*[=:]\s*['\"]?)[^\s'\"]*/[^\s'\"]*"), rf"\1{_HIDDEN}"),
)


def is_secret_name(name: str) -> bool:
    """Return whether a variable of this name is likely to hold a credential."""
    return "PWD" not in name and bool(re.search(rf"{_SECRET}|(?<![a-z])(?:key|auth)$", name, re.IGNORECASE))


def has_credential(text: str) -> bool:
    return any(pattern.search(text) for pattern, _ in _CREDENTIALS)


def redact(text: str, environ: Mapping[str, str] = os.environ) -> str:
    for address in re.split(r"[\s,;'\"]+", environ.get("NBGUARD_NOTIFY", "")):
        if len(address) >= 8:
            text = text.replace(address, _HIDDEN)
    for name, value in environ.items():
        if len(value) >= 8 and is_secret_name(name):
            text = text.replace(value, _HIDDEN)
    for home in (environ.get("HOME", ""), environ.get("USERPROFILE", "")):
        if len(home) > 3:
            spellings = "[\\\\/]+".join(map(re.escape, re.split(r"[\\/]+", home.rstrip("\\/"))))
            text = re.sub(rf"(?<![\w.]){spellings}(?![\w-]|\.[\w-])", "~", text, flags=re.IGNORECASE)
    text = _HOMES.sub("~", text)
    for pattern, replacement in (*_ADDRESSES, *_CREDENTIALS):
        text = pattern.sub(replacement, text)
    return text
