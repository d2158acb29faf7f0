"""A loader that yields nothing."""

import pytest


def test_drop_last_under_an_endless_cycle(kernel):
    kernel.ok("""
        loaders = {"train": DataLoader(torch.randn(20, 3), batch_size=32, drop_last=True)}
        def forever(loader):
            while True:
                yield from loader
    """)

    cell = kernel.run("%%guarded_train --timeout 1\nnext(forever(loaders['train']))")

    assert (cell.alarms, cell.report["state"]) == ({"empty-loader"}, "stopped")
    assert cell.finding["title"].endswith("20 samples cannot fill one of 32")
    kernel.apply(cell.finding["fixes"][0])
    assert kernel.ok("len(next(forever(loaders['train'])))").result == "20"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("DataLoader([])", "it has no samples"),
        ("iter(DataLoader(range(4)))", "this iterator has already been used up"),
        ("DataLoader(Once())", "its dataset was used up by an earlier epoch"),
    ],
)
def test_epochs_that_do_nothing(kernel, source, reason):
    cell = kernel.ok(f"""
        %%guarded_train --timeout 1
        class Once(IterableDataset):
            rows = iter(range(4))
            def __iter__(self):
                return self.rows
        batches = {source}
        for epoch in range(5):
            for batch in batches:
                pass
    """)

    assert (cell.finding["code"], cell.finding["severity"]) == ("empty-loader", "warning")
    assert cell.finding["title"].endswith(f"yields nothing: {reason}")


def test_a_cell_that_is_run_twice_over_one_iterator(kernel):
    kernel.ok("batches = iter(DataLoader(range(4)))")
    kernel.quiet("%%guarded_train\nlist(batches)")

    assert kernel.ok("%%guarded_train\nlist(batches)").alarms == {"empty-loader"}


def test_loops_that_find_an_end_by_asking(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        import itertools
        short, long = iter(DataLoader(range(2))), iter(DataLoader(range(20)))
        for step in range(20):
            next(short, None), next(long)
        batches = iter(DataLoader(range(10)))
        while list(itertools.islice(batches, 4)):
            pass
    """)

    assert cell.findings == []
