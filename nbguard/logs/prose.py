"""Tell a log's own words from what a person has written around them, and find its last count of batches."""

from __future__ import annotations

import re

_OPENERS = (
    "I|I'm|I've|My|We|Hi|Hello|Hey|Any|Anyone|Can|Could|Does|Has anyone|How|What|Why|Is "
    "there|Thanks|Thank you"
    "|Please help|Help|Edit|EDIT|Update|This happens|It happens|It works|It worked|Here is|Here's"
)
# Where a sentence of a person's begins. They are seldom careful of the full stop before it.
SENTENCE = re.compile(rf"(?:^|(?<=\s))(?:{_OPENERS})[ ,!:.]|^(?:i|my|any|how|what|why|thanks|can) ")
_EXCEPTION = re.compile(r"\b(?:\w+\.)*[A-Z]\w*(?:Error|Exception): ")
_COUNT = re.compile(r"(?i:(epochs?)\W{0,3})?(?<![\d./])(\d{1,7}) ?(?:/|of) ?(\d{1,7})(?![\d/.])")


def without_prose(message: str, phrase: str) -> str:
    """`phrase` is what made it an error. In a person's own sentence, only that is the log's."""
    at = message.lower().find(phrase.strip(" '\"`").lower())
    if at < 0:
        return message
    if before := list(SENTENCE.finditer(message, 0, at)):
        if not (raised := _EXCEPTION.search(message, before[-1].end(), at + len(phrase) + 2)):
            quoted = re.search(
                rf"[`\"']([^`\"]*{re.escape(message[at : at + len(phrase)])}[^`\"]*)[`\"]", message
            )
            return (
                quoted[1]
                if quoted
                else re.split(r"(?<=[.?])\s|,| (?:when|while|after|and|but|on|every) ", message[at:])[0]
            )
        message = message[raised.start() :]
        at = max(0, at - raised.start())
    after = SENTENCE.search(message, at + len(phrase))
    return message[: after.start()].rstrip(' "`') if after else message


def progress_in(lines: list[str]) -> tuple[int, ...]:
    """Such as 195/196, but not "Epoch 3/10", nor anything in a traceback."""
    for line in reversed(lines[-120:]):
        counts = [] if line.lstrip().startswith(("File ", "return ")) else _COUNT.findall(line[-300:])
        batches = [
            (int(done), int(total))
            for epoch, done, total in counts
            if not epoch and int(done) <= int(total) >= 5
        ]
        if batches:
            return batches[-1]
    return ()
