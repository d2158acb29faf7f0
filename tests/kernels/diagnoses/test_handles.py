"""Handles that forked workers share, and those that only look so."""

import pytest

pytestmark = pytest.mark.linux

FILES = """
import h5py, lmdb, mmap, sqlite3, tarfile, zipfile
open("rows.bin", "wb").write(bytes(200_000))
with zipfile.ZipFile("rows.zip", "w") as archive: [archive.writestr(f"{i}", bytes(9000)) for i in range(64)]
with tarfile.open("rows.tar", "w") as archive: archive.add("rows.bin")
with sqlite3.connect("rows.db") as database: database.execute("create table t (x)")
with h5py.File("rows.h5", "w") as file: file["x"] = np.arange(64)
for name in ("read.lmdb", "write.lmdb"): lmdb.open(name).close()
"""


@pytest.fixture
def read_through(kernel):
    if not (kernel.folder / "rows.bin").exists():
        kernel.ok(FILES)

    def run(opener, read, options="num_workers=2"):
        cell = kernel.run(f"""
            %%guarded_train
            class Store(Rows):
                def __init__(self):
                    super().__init__()
                    self.source = {opener}
                def __getitem__(self, i):
                    try: {read}
                    except Exception: pass  # a garbled read, which is the point
                    return i
            store = Store()
            loader = DataLoader(store, 4, {options})
            list(loader);
        """)
        if cell.findings:
            kernel.apply(cell.finding["fixes"][0])
            assert not kernel.quiet("%%guarded_train\nlist(loader);").findings
        kernel.ok("store.source.close()")
        return cell

    return run


@pytest.mark.parametrize(
    ("opener", "read"),
    [
        ("open('rows.bin', 'rb')", "self.source.seek(i * 3000); self.source.read(4)"),
        ("zipfile.ZipFile('rows.zip')", "self.source.read(str(i))"),
        ("tarfile.open('rows.tar')", "self.source.extractfile('rows.bin').read()"),
        ("sqlite3.connect('rows.db')", "self.source.execute('select * from t')"),
        ("h5py.File('rows.h5', 'r+')", "self.source['x'][i]"),
        ("lmdb.open('write.lmdb')", "self.source.stat()"),
    ],
)
def test_a_shared_handle_is_named(read_through, opener, read):
    cell = read_through(opener, read)

    assert cell.alarms == {"shared-handle"}
    assert "dataset.source" in cell.finding["title"]


@pytest.mark.parametrize(
    ("opener", "read"),
    [
        ("open('rows.bin', 'rb')", "os.pread(self.source.fileno(), 4, i)"),
        ("open('rows.bin', 'rb')", "self.source = open('rows.bin', 'rb'); self.source.read(4)"),
        ("open('rows.bin', 'rb')", "mmap.mmap(self.source.fileno(), 0, access=mmap.ACCESS_READ)[i]"),
        ("open('log.txt', 'a')", "print(i, file=self.source, flush=True)"),
        ("sqlite3.connect(':memory:')", "self.source.execute('select 1')"),
        ("h5py.File('rows.h5', 'r')", "self.source['x'][i]"),
        ("lmdb.open('read.lmdb', readonly=True)", "self.source.stat()"),
    ],
)
def test_safe_handles_are_silent(read_through, opener, read):
    cell = read_through(opener, read)

    assert (cell.status, cell.findings) == ("ok", [])


def test_one_worker_shares_with_nobody(read_through):
    assert not read_through("open('rows.bin', 'rb')", "self.source.read(9000)", "num_workers=1").findings


@pytest.mark.parametrize(
    "files", ["[open(str(n), 'rb', 0) for n in range(80)]", "{n: open(str(n), 'rb', 0) for n in range(80)}"]
)
def test_the_fix_opens_every_file_of_many_again(kernel, files):
    cell = kernel.ok(f"""
        %%guarded_train
        for n in range(80): open(str(n), "wb").write(bytes([n] * 9))
        class Shards(Rows):
            def __getitem__(self, i):
                return self.files[i].read(1)[0]
        loader = DataLoader(Shards(size=80), 4, num_workers=2)
        loader.dataset.files = {files}
        list(loader);
    """)

    kernel.apply(cell.finding["fixes"][0])

    assert (
        kernel.quiet("%%guarded_train\ntorch.cat(list(loader)).tolist() == list(range(80))").result == "True"
    )
