"""Name many ranks in few words."""

from __future__ import annotations

from collections.abc import Sequence

from nbguard.model.evidence import Rank

MOST_NAMED = 8  # the most ranks, or ranges of ranks, that a message lists
_MOST_HOSTS = 2
_SHORTEST_RANGE = 4


def names(ranks: Sequence[Rank]) -> str:
    """Return words such as "Ranks 0, 8-15 (node-a, node-b)". Only remote ranks have a host."""
    if len(ranks) == 1:
        return ranks[0].name
    words = numbers([rank.place.rank or 0 for rank in ranks])
    if not all(rank.remote for rank in ranks):
        return words
    hosts = list(dict.fromkeys(rank.remote.host for rank in ranks if rank.remote))
    if len(hosts) > _MOST_HOSTS:
        return f"{words} ({len(hosts):,} hosts)"
    return f"{words} ({', '.join(hosts)})"


def numbers(ranks: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(ranks):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts: list[tuple[str, int]] = []  # the words for some ranks, and how many they are
    for run in runs:
        if len(run) >= _SHORTEST_RANGE:
            parts.append((f"{run[0]}-{run[-1]}", len(run)))
        else:
            parts += [(str(number), 1) for number in run]
    noun = "Ranks" if len(ranks) > 1 else "Rank"
    listed = ", ".join(words for words, _ in parts[:MOST_NAMED])
    if more := sum(count for _, count in parts[MOST_NAMED:]):
        return f"{noun} {listed} and {more} more"
    return f"{noun} {listed}"
