import contextlib
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from nbguard.record.ring import RingFile


@given(st.lists(st.binary(max_size=40), max_size=12))
def test_a_ring_keeps_the_newest_bytes(pieces):
    with tempfile.TemporaryDirectory() as folder:
        RingFile.allocate(path := str(Path(folder, "ring")), 32)
        with contextlib.closing(RingFile(path)) as ring:
            for piece in pieces:
                ring.write(piece)

            assert ring.read(0) == (b"".join(pieces)[-32:], sum(map(len, pieces)))
