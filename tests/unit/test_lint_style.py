import pytest

from tools.lint_style import complaints_in


@pytest.mark.parametrize(
    "source",
    [
        "lines += [line] * (count > 1)",
        "lines += [line] * worker.earlier",
        "title + ', again' * repeats",
        "seconds * bool(limit)",
        "seconds * (not idle)",
        "text *= a and b",
        "1 if a else 2 if b else 3",
    ],
)
def test_a_packed_line_is_found(source):
    assert len(list(complaints_in(source))) == 1


@pytest.mark.parametrize(
    "source", ["[0] * WORDS", "' ' * width", "[None] * len(rows)", "workers * (ahead or 0)"]
)
def test_a_real_multiplication_passes(source):
    assert list(complaints_in(source)) == []
