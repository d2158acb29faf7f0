from nbguard.logs.fold import RepeatFolder


def shown(text, verbatim):
    folder = RepeatFolder()
    folder.verbatim = verbatim
    return folder.feed(text, 0) + folder.finish(1)


def test_repeats_are_counted_unless_it_is_verbatim():
    assert shown("again and again\n" * 4, True) == "again and again\n" * 4
    assert "Repeated 3 more times" in shown("again and again\n" * 4, False)


def test_a_flood_of_lines_with_carriage_returns_is_cut():
    flood = "".join(f"\rline {n}\n" for n in range(50_000))

    assert all(50 < shown(flood, verbatim).count("\n") < 500 for verbatim in (True, False))


def test_a_bar_that_redraws_one_line_ends_where_it_should():
    assert "\r999 of 999\n" in shown("".join(f"\r{n} of 999" for n in range(1000)) + "\n", True)
