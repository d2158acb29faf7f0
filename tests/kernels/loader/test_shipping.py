"""What a cell defines reaches spawned workers."""

import multiprocessing

import pytest

METHODS = [method for method in multiprocessing.get_all_start_methods() if method != "fork"]
DEFINITIONS = """
import abc, collections, dataclasses, enum, functools, pickle, typing
SCALE, OFFSET = 3, None
class Split(enum.Enum):
    TRAIN = 1
Pair = collections.namedtuple("Pair", "value split")
class Meta(typing.NamedTuple):
    shared: bool
@dataclasses.dataclass(frozen=True)
class Batch:
    rows: list
class Base(Dataset, abc.ABC):
    def __init__(self): self.values = torch.arange(8.0)
    def __len__(self): return len(self.values)
    @property
    def offset(self): return OFFSET
    def __getitem__(self, i): return float(self.values[i]) * SCALE + self.offset
class Scaled(Base):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform
    def __getitem__(self, i):
        meta = pickle.loads(pickle.dumps(Meta(self.values.is_shared())))
        return Pair(self.transform(super().__getitem__(i)), Split.TRAIN), meta
def adding(amount):
    return lambda value: value + amount
def init(worker):
    global OFFSET
    OFFSET = 100
data, Old = Scaled(adding(0.5)), Batch
collate = functools.partial(lambda kind, rows: kind(rows), Batch)
class Batch: pass
class Scaled: pass
"""


@pytest.mark.parametrize("method", METHODS)
def test_definitions_go_out_and_instances_come_back(kernel, method):
    kernel.ok(DEFINITIONS)
    kernel.ok(f"""
        loader = DataLoader(data, 4, num_workers=1, collate_fn=collate, worker_init_fn=init,
                            multiprocessing_context={method!r}, persistent_workers=True)
    """)

    cell = kernel.quiet("%%guarded_train\nbatches = list(loader)")

    assert (cell.finding["code"], cell.finding["severity"]) == ("cell-definition", "note")
    assert all(words in cell.text for words in ("Scaled", "a lambda", "without nbguard"))
    kernel.ok("""
        for each in (batches, list(loader)):  # the same workers, unguarded
            assert [type(batch) for batch in each] == [Old, Old]
            pair, meta = each[1].rows[0]
            assert (type(pair), pair, meta) == (Pair, (112.5, Split.TRAIN), Meta(True))
        assert not hasattr(multiprocessing.reduction.ForkingPickler, "reducer_override")
        del loader
    """)


def test_an_exception_from_a_cell_keeps_its_class(kernel):
    cell = kernel.ok("""
        %%guarded_train
        class Corrupt(Exception): pass
        def fail(): raise Corrupt("sample")
        try: list(DataLoader(Rows(fail, 0), num_workers=1, multiprocessing_context="spawn"))
        except Corrupt: print("caught")
    """)

    assert cell.stdout == "caught\n"


def test_a_crash_in_a_sent_definition_shows_its_line(kernel):
    cell = kernel.run("""
        %%guarded_train
        def decode():
            os.abort()
        list(DataLoader(Rows(decode, 0), num_workers=1, multiprocessing_context="spawn"))
    """)

    assert "line 3, in decode: os.abort()" in cell.text


def test_a_loader_that_needs_nothing_takes_torchs_own_path(start_kernel):
    kernel = start_kernel()

    cell = kernel.quiet("""
        %%guarded_train
        list(DataLoader(TensorDataset(torch.ones(2)), num_workers=1, multiprocessing_context="spawn"))
        "cloudpickle" in sys.modules
    """)

    assert (cell.result, cell.findings) == ("False", [])


@pytest.mark.parametrize(
    ("dataset", "path"),
    [
        ("Rows(at={'log': open(os.devnull)})", "dataset.at['log']"),
        ("Rows(lambda: guard_lock.locked())", "guard_lock is a _thread.lock"),
        ("Rows(at=[threading.Lock(), threading.RLock()][::-1])", "dataset.at[0] is a _thread.RLock"),
    ],
)
def test_what_cannot_be_sent_is_named(kernel, dataset, path):
    cell = kernel.run(f"""
        %%guarded_train
        guard_lock = threading.Lock()
        list(DataLoader({dataset}, num_workers=1, multiprocessing_context="spawn"))
    """)

    assert (cell.status, cell.alarms) == ("error", {"unpicklable-dataset"})
    assert path in cell.finding["title"]
