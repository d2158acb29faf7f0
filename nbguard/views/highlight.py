"""Split a line of Python into the pieces that the card colours."""

from __future__ import annotations

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, Operator, String

_KINDS = (
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (String, "string"),
    (Number, "number"),
    (Comment, "comment"),
)


def tokens(code: str) -> list[tuple[str, str]]:
    """Return the code in pieces, each with its kind. The kind of a piece that gets no colour is ""."""
    pieces: list[tuple[str, str]] = []
    for _, token, text in PythonLexer().get_tokens_unprocessed(code):
        kind = next((name for family, name in _KINDS if token in family), "")
        if pieces and pieces[-1][0] == kind:
            text = pieces.pop()[1] + text
        pieces.append((kind, text))
    return pieces
