"""Ordinary code gives what it gives without nbguard, in a guarded cell and with nbguard only loaded."""

import signal

import psutil
import pytest

from tests.kernel import eventually

pytestmark = pytest.mark.linux
either_cell = pytest.mark.parametrize("magic", ["pass", "%%guarded_train"], ids=["loaded", "guarded"])


@either_cell
@pytest.mark.parametrize("name", ["_process_chunk", "mapstar", "starmapstar", "_write_generator_to_queue"])
def test_a_function_that_is_named_like_a_librarys(kernel, magic, name):
    cell = kernel.ok(f"""
        {magic}
        import concurrent.futures, functools
        def {name}(*numbers):
            return repr(numbers)
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            first = pool.submit(functools.partial({name}, 1), [2], 3).result()
        with multiprocessing.Pool(1) as pool:
            second = pool.apply({name}, ((1, [2]),))
        print(first, second)
    """)

    assert cell.stdout == "(1, [2], 3) ((1, [2]),)\n"


@either_cell
@pytest.mark.parametrize("name", ["worker", "_process_worker"])
def test_a_process_whose_target_is_named_like_a_pools_worker(kernel, magic, name):
    cell = kernel.ok(f"""
        {magic}
        def {name}(tasks, answers):
            answers.put((tasks.get(), sorted({{"get", "put"}} & {{*vars(tasks), *vars(answers)}})))
        tasks, answers = multiprocessing.Queue(), multiprocessing.Queue()
        child = multiprocessing.Process(target={name}, args=(tasks, answers))
        child.start(), tasks.put((1, 2, 3, 4, 5))
        answers.get(), child.join()
    """)

    assert cell.result == "(((1, 2, 3, 4, 5), []), None)"


@either_cell
def test_a_loop_on_wait_ends(start_kernel, magic):
    cell = start_kernel(prelude="import os").ok(f"""
        {magic}
        if not os.fork():
            os._exit(0)
        ended = 0
        try:
            while os.wait():
                ended += 1
        except ChildProcessError:
            print(ended)
    """)

    assert cell.stdout == "1\n"


@either_cell
def test_a_childs_crash_reaches_the_users_fault_log(start_kernel, magic):
    kernel = start_kernel(prelude="import ctypes, faulthandler, multiprocessing")
    kernel.ok("log = open('faults.log', 'w'); faulthandler.enable(log)")

    kernel.ok(f"""
        {magic}
        def decode():
            ctypes.string_at(0)
        child = multiprocessing.get_context("fork").Process(target=decode)
        child.start(), child.join()
    """)

    assert "in decode" in (kernel.folder / "faults.log").read_text()


def test_starting_a_process_runs_the_same_code_however_many_variables_there_are(start_kernel):
    kernel = start_kernel(prelude="import multiprocessing, sys")
    kernel.ok("""
        def lines_run(variables):
            globals().update({f"variable_{number}": number for number in range(variables)})
            child, lines = multiprocessing.get_context("fork").Process(target=int), []
            def trace(frame, event, _):
                lines.append("nbguard" in frame.f_code.co_filename)
                return trace
            sys.settrace(trace)
            child.start()
            sys.settrace(None)
            child.join()
            return sum(lines)
    """)

    assert kernel.ok("few = lines_run(3000); lines_run(100_000) / few < 1.2").result == "True"


def test_a_pool_whose_idle_worker_an_interrupt_has_replaced(kernel):
    kernel.ok("pool = multiprocessing.Pool(1); pool.map(abs, range(4))")
    worker = psutil.Process(int(kernel.ok("pool.apply(os.getpid)").result))
    eventually(lambda: worker.status() == psutil.STATUS_SLEEPING)
    worker.send_signal(signal.SIGINT)
    eventually(lambda: not worker.is_running())

    cell = kernel.quiet("%%guarded_train\npool.map(time.sleep, [3, 0]), pool.terminate()")

    assert cell.result == "([None, None], None)"


@pytest.mark.parametrize(
    "wait",
    [
        "child = multiprocessing.Process(target=queue.Queue().get); child.start(); child.join(5); child.kill()",
        "with multiprocessing.Pool(1) as pool: pool.apply_async(eval, ('queue.Queue().get()', {})).wait(5)",
        "job = subprocess.Popen('cat', stdin=subprocess.PIPE)\n"
        "with contextlib.suppress(subprocess.TimeoutExpired): job.wait(5)\njob.kill(), job.wait()",
        "with contextlib.suppress(queue.Empty): multiprocessing.Queue().get(timeout=5)",
    ],
    ids=["join", "result", "command", "queue"],
)
@pytest.mark.slow
def test_a_wait_with_a_timeout_of_its_own(kernel, impatient, wait):
    kernel.ok("import builtins, contextlib; builtins.queue = queue")

    kernel.quiet(f"%%guarded_train\n{wait}")


def test_a_guard_has_written_its_last_report_when_it_stops_running(kernel):
    kernel.ok("""
        from unittest import mock
        from nbguard.guarding.recorder import Recorder
        from nbguard.record.reading import Record
        seen = []
        def end(recorder, stock=Recorder.end):
            record = Record(recorder.folder)
            seen.append((record.running, record.state.report.state))
            stock(recorder)
        spy = mock.patch.object(Recorder, "end", end)
        spy.start()
    """)

    kernel.run("%%guarded_train\nraise MemoryError")

    assert kernel.ok("spy.stop(); (True, 'failed') in seen").result == "True"
