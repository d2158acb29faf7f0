import pytest

from tools.lint_hooks import patches_in


@pytest.mark.parametrize(
    "source",
    [
        "import os\nos.system = mine",
        "import os\nos.environ['A'] = 'b'",
        "import sys\nsys.meta_path.insert(0, finder)",
        "from torch.utils.data import DataLoader\nDataLoader.__iter__ = mine",
        "import sys\ndel sys.modules['torch'].save",
        "pass\nsetattr(owner, name, mine)",
        "pass\nvars(process)['run'] = mine",
        "pass\niterator._timeout = 5",
        "def get(): ...\nqueue.get = get",
    ],
)
def test_a_patch_is_found(source):
    assert patches_in(source) == [2]


@pytest.mark.parametrize(
    "source",
    [
        "self._count = 1",
        "track.batch += 1",
        "names.append(name)",
        "from nbguard.run import current\ncurrent.guard = None",
        "copy._name = name  # our own object",
    ],
)
def test_a_change_to_our_own_object_passes(source):
    assert patches_in(source) == []
