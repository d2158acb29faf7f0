"""A spawned pool's worker, or a spawned Process, behaves as a forked one would."""

import pytest

pytestmark = pytest.mark.linux


@pytest.fixture(autouse=True)
def spawn(kernel):
    kernel.ok("import concurrent.futures, functools; spawn = multiprocessing.get_context('spawn')")


@pytest.mark.slow
def test_a_worker_trains_its_own_copy_of_a_model(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        model, board = nn.Linear(1, 1, bias=False), torch.zeros(1).share_memory_()
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        def trial():
            model(torch.ones(1)).backward(), optimizer.step(), board.add_(1)
            return model.weight.item()
        with spawn.Pool(1) as pool:
            theirs = pool.apply(trial)
        child = spawn.Process(target=trial)
        child.start(), child.join()
        theirs, model.weight.item(), model.weight.is_shared(), board.item()
    """)

    assert cell.result == "(0.0, 1.0, False, 2.0)"


def test_what_an_initializer_has_set_lasts(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        table, cache = None, {}
        def load():
            global table
            table, cache["ready"] = [1, 2], True
        def first(_): return table, cache
        def second(_): return len(table), cache
        with spawn.Pool(1, load) as pool:
            answers = pool.map(first, [0]) + pool.map(second, [0])
        answers, table
    """)

    assert cell.result == "([([1, 2], {'ready': True}), (2, {'ready': True})], None)"


def test_all_workers_see_a_global_as_it_was_at_the_first_task(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        scale, both = 1, spawn.Barrier(2)
        def read(together):
            if together:
                both.wait(60)
            return scale
        with spawn.Pool(2) as pool:
            first = pool.apply_async(read, (False,))
            scale = 2
            answers = [first.get(), *pool.map(read, [True, True], 1)]
        answers
    """)

    assert cell.result == "[1, 1, 1]"


def test_a_cached_function(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        @functools.lru_cache(None)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            answers = list(pool.map(fibonacci, [10, 80]))
        answers
    """)

    assert cell.result == "[55, 23416728348467685]"


def test_a_global_is_sent_once(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        class Table:
            def __getstate__(self):
                with open("pickled.log", "a") as log:
                    log.write("x")
                return {"rows": 3}
        table = Table()
        def one(n): return table.rows
        def other(n): return table.rows + n
        with spawn.Pool(2) as pool:
            answers = pool.map(one, range(20), 1) + pool.map(other, range(20), 1)
            answers += [pool.apply(lambda n: table.rows, (n,)) for n in range(5)]
        sum(answers), open("pickled.log").read()
    """)

    assert cell.result == "(325, 'x')"


def test_workers_that_are_replaced_between_cells_start_well(kernel):
    kernel.quiet("""
        %%guarded_train
        def load():
            global offset
            offset = 10
        def add(n): return n + offset
        pool = spawn.Pool(1, load, maxtasksperchild=1)
        pool.apply(add, (1,))
    """)

    cell = kernel.ok("answers = pool.map_async(add, [2, 3], 1).get(60); pool.terminate(); answers")

    assert cell.result == "[12, 13]"
    assert "Can't get attribute" not in kernel.terminal


def test_a_global_that_cannot_be_sent_fails_only_its_own_task(kernel):
    cell = kernel.ok("""
        %%guarded_train
        numbers, scale = (n for n in range(3)), [2]
        def bad(): return scale, next(numbers)
        def good(): return scale
        with spawn.Pool(1) as pool:
            failed = pool.apply_async(bad)
            answer = pool.apply(good)
        failed.successful(), answer
    """)

    assert cell.result == "(False, [2])"
