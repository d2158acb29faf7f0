import traceback

from hypothesis import given
from hypothesis import strategies as st

from nbguard.companion import main
from nbguard.logs.fold import RepeatFolder
from nbguard.logs.tracebacks import HEADER, parse_dump, parse_tracebacks

WORDS = st.text("abcdefgh ", min_size=1, max_size=20).map(str.strip).filter(bool)
FRAMES = st.lists(st.tuples(st.text("abé/\\ .", min_size=1), st.integers(1, 10**6), WORDS, WORDS), min_size=1)
SCRAPS = st.lists(st.sampled_from([HEADER, "\n", "\r", '  File "a", line 1, in f', "E: x", " "]) | st.text())


@given(FRAMES, WORDS, st.sampled_from(["\n", "\r\n"]))
def test_a_printed_traceback_reads_back(frames, message, newline):
    text = "".join([HEADER, "\n", *traceback.format_list(frames), f"a.b.Oops: {message}\n"])

    (error,) = parse_tracebacks(text.replace("\n", newline))

    assert (error.kind, error.message) == ("Oops", message)
    assert (error.frames[0].file, error.frames[0].line, error.frames[0].function) == frames[0][:3]


@given(SCRAPS)
def test_any_text_gives_no_more_than_it_holds(scraps):
    text = "".join(scraps)

    assert len(parse_tracebacks(text)) <= text.count(HEADER)
    assert len(parse_dump(text)) <= text.count("most recent call first")


@given(st.lists(WORDS, max_size=30), st.integers(1, 50))
def test_folding_shows_each_line_once_however_it_is_cut(lines, step):
    text, folder = "".join(line + "\n" for line in lines), RepeatFolder()

    shown = "".join(folder.feed(text[at : at + step], 0) for at in range(0, len(text), step))

    assert shown.splitlines() == list(dict.fromkeys(lines))


def test_a_flood_of_different_lines_is_cut_and_counted():
    folder = RepeatFolder()

    shown = folder.feed("".join(f"bad file {n}.png\n" for n in range(5000)), 0) + folder.finish(0)

    assert shown.count("bad file") == 100
    assert "4,900 more messages" in shown


@given(st.binary(max_size=30), st.integers(1, len(main.END) - 1))
def test_half_a_command_is_held_back(before, cut):
    data = before.replace(b"\0", b"") + main.END[:cut]

    assert main._split_unfinished(data)[1] == main.END[:cut]


def test_a_coloured_traceback_reads_like_a_plain_one():
    def printed(kind, message):
        place = '  File \x1b[35m"train.py"\x1b[0m, line \x1b[35m7\x1b[0m, in \x1b[35mload\x1b[0m'
        return f"{HEADER}\n{place}\n\x1b[1;35m{kind}\x1b[0m: \x1b[35m{message}\x1b[0m\n"

    folder, failure = RepeatFolder(), printed("ValueError", "bad")

    shown = folder.feed(failure + printed("AssertionError", "can only test a child process"), 0)

    assert (shown, folder.noise) == (failure, 1)
    assert [(error.text, error.frames[0].line) for error in folder.errors] == [("ValueError: bad", 7)]
