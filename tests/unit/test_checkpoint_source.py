"""What is read from source: a rewritten loop does what it did, and an edit is told from chance."""

import ast

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from nbguard.checkpoint.identity import provenance
from nbguard.checkpoint.position import sites
from nbguard.checkpoint.position.plan import Plan


def indented(lines):
    return [f"    {line}" for line in lines]


def blocks(inner):
    body = st.lists(inner, min_size=1, max_size=3).map(
        lambda parts: [line for part in parts for line in part]
    )
    ending = st.sampled_from(["break", "continue", "return len(log)", "pass", "raise KeyError"])
    head = st.sampled_from(["for x in range(3):", "while len(log) % 5:", "for x in ():"])

    def loop(head, body, ending, orelse):
        lines = [head, *indented(["backward()", *body, f"if len(log) % 4 == 0: {ending}"])]
        return lines + (["else:", *indented(orelse)] if orelse else [])

    def guarded(body):
        return [
            "try:",
            *indented(body),
            "except KeyError:",
            "    log.append('caught')",
            "finally:",
            "    log.append('end')",
        ]

    return st.builds(loop, head, body, ending, st.none() | body) | body.map(guarded)


@seed(5)
@settings(deadline=None)
@given(st.recursive(st.just(["log.append('plain')"]), blocks, max_leaves=4))
def test_a_rewritten_function_does_what_it_did(lines):
    source = "\n".join(["def fit():", *indented(lines)])

    def run(tree):
        log = [0]

        def backward():
            log.append("step")
            if len(log) > 300:
                raise OverflowError

        names = {"log": log, "backward": backward}
        exec(compile(tree, "<cell>", "exec"), names)
        try:
            return names["fit"](), log
        except (KeyError, OverflowError) as error:
            return type(error), log

    assert run(Plan({}).rewrite(ast.parse(source), is_the_cell=True)) == run(ast.parse(source))


def site_of(source):
    return sites.describe(ast.parse(source).body[0], "", nests=False)


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("for x in xs:\n    y = f(x)\n    total += y", ("f", "total", "xs")),
        ("for x in xs:\n    if x: best = x\n    print(best)", ("best", "print", "xs")),
        ("while a:\n    if a: b = 1\n    else: b = 2\n    c = [d for d in b]", ("a",)),
    ],
)
def test_what_a_loop_reads(source, reads):
    assert site_of(source).reads == reads


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("for e in tqdm(range(1, cfg.epochs + 1)): print(f'{cfg.epochs}')", ("epochs",)),
        ("for e in range(cfg['epochs']): rate = e / cfg['epochs']", ()),
        ("for e in range(n - k): pass", ()),
        ("while True:\n    if step > most: break", ("most",)),
    ],
)
def test_what_only_gives_the_length(source, names):
    assert site_of(source).length_names == names


def test_no_long_string_is_shown():
    assert [line.text for line in site_of("for x in f('short'):\n    login('a-long-secret')").lines] == [
        "for x in f('short'):",
        "login('...')",
    ]


def origin(name, *cells):
    found = provenance.of_history(cells).by_name[name]
    return found.steps, found.code


CELLS = ("n = 9", "def make(): return rand(n)", "data = make()", "data = data.float()")


@pytest.mark.parametrize(
    "cells",
    [
        (*CELLS, "print(data); plot(data)"),
        (*CELLS, CELLS[-1]),
        ("n = 8", "data = old()", *CELLS),
        ("n = 9  # a remark", "other = 1", *CELLS[1:]),
        (*CELLS[:2], "get_ipython().run_cell_magic('time', '', 'data = make()')", CELLS[3]),
    ],
)
def test_what_is_no_edit(cells):
    assert origin("data", *cells) == origin("data", *CELLS)


@pytest.mark.parametrize(
    "cells",
    [
        ("n = 8", *CELLS[1:]),
        (CELLS[0], "def make(): return randn(n)", *CELLS[2:]),
        (*CELLS, "data[0] = 1"),
        (*CELLS, "random.shuffle(data)"),
        (*CELLS, "data.mul_(2)"),
        (*CELLS, "def again():\n    global data\n    data = 1", "again()"),
    ],
)
def test_what_is_an_edit(cells):
    assert origin("data", *cells) != origin("data", *CELLS)
