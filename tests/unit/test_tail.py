from hypothesis import given
from hypothesis import strategies as st

from nbguard.model.report import Report
from nbguard.notebook.tail import Tail
from nbguard.server.accounts import Account


def tail_of(*pieces):
    tail = Tail()
    for stream, text in pieces:
        tail.add(stream, text)
    return tail.lines


def test_a_bar_is_one_line_and_the_prints_beside_it_stay_whole():
    bar = [("stderr", f"\r\x1b[32m{done}%\x1b[0m") for done in range(1000)]
    inner = [("stderr", "\n\rinner 5%\x1b[A")] * 50

    assert tail_of(("stdout", "epoch 1: "), *bar, ("stdout", "0.5\r\n")) == ("epoch 1: 0.5", "999%")
    assert tail_of(("stdout", "start\n"), *inner, ("stderr", "\router")) == ("start", "outer")


@given(st.text("ab \r\n"), st.integers(0, 50))
def test_it_does_not_matter_how_the_text_is_cut_into_messages(text, cut):
    assert tail_of(("stdout", text[:cut]), ("stdout", text[cut:])) == tail_of(("stdout", text))


def test_it_is_bounded():
    lines = tail_of(("stdout", "".join(f"{number} {'x' * 5000}\n" for number in range(1000))))

    assert [line.split()[0] for line in lines] == [str(number) for number in range(985, 1000)]
    assert max(map(len, lines)) == 200


def test_a_page_gets_only_the_lines_that_it_has_missed():
    account = Account(Report(printed=("a", "b", "same", "same")))

    assert account.after_line(None).report.printed == ()
    assert account.after_line("b").report.printed == ("same", "same")
    assert account.after_line("same") == account.after_line("long gone") == account
