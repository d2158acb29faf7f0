"""A frame gets the user's lines, numbered as in the notebook."""

import random

from IPython.core.inputtransformer2 import TransformerManager

from nbguard.model.code import Frame
from nbguard.notebook.transform import make_transformer
from nbguard.probes.cell_text import StoredCells, as_written
from nbguard.probes.sources import Sources
from nbguard.record.flight import Cell

LINES = ["", "x = 1", "!ls", "files = !ls -l", "%time y = 2", "!echo a \\\n  b", "z = 1 + \\\n  2", "# note"]


def compiled(source):
    manager = TransformerManager()
    manager.cleanup_transforms.insert(0, make_transformer(manager.transform_cell))
    return manager.transform_cell(source)


def test_each_compiled_line_is_found_in_the_cell():
    for seed in range(200):
        chance = random.Random(seed)
        top = chance.choice(["", "\n\n", "%%guarded_train --recover\n", "\n%%guarded_train\n\n"])
        body = [*chance.choices(LINES, k=chance.randrange(5)), "boom()", *chance.choices(LINES, k=2)]
        source = top + "\n".join(body)
        sources = Sources(StoredCells([Cell("cell.py", "Cell In[1]", source)]))

        frame = sources.frame(Frame("cell.py", compiled(source).split("\n").index("boom()") + 1, "<module>"))

        lines = source.split("\n")
        start = frame.context_start - 1
        assert (frame.source, frame.line) == ("boom()", lines.index("boom()") + 1), source
        assert list(frame.context) == lines[start : start + len(frame.context)]
        assert frame.context[0]
        assert frame.context[-1]
        assert sources.frame(frame).line == frame.line


def test_context_is_two_lines_before_and_one_after_and_only_for_the_users_code(tmp_path):
    path = tmp_path / "data.py"
    path.write_text(f"a = 1\ndef f():\n    b = '{'b' * 300}'\n    c = 3\n    d = 4\n    e = 5\n")

    own, runtime = Sources().frames((Frame(str(path), 4, "f"), Frame(random.__file__, 1, "f")))

    assert own.context_start == 2
    assert own.context == ("def f():", f"    b = '{'b' * 300}"[:240], "    c = 3", "    d = 4")
    assert runtime.source
    assert not runtime.context


def test_a_cell_that_only_python_still_has_gets_its_magics_back():
    source = "%%guarded_train --recover\n!ls\nif x:\n    y = !ls\n    %time f('a')\n"

    assert as_written(compiled(source)) == source
    assert as_written(compiled("%%time\nf()\n")).strip() == "%%time\nf()"
