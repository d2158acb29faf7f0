"""Each target in the registry is put back, whatever ends the cell. NBGUARD_STORM=full tries every step."""

import ast
import os
import random
from pathlib import Path

import pytest

from tests.kernel import Cell

FULL = os.getenv("NBGUARD_STORM") == "full"
pytestmark = [pytest.mark.linux, pytest.mark.sampled]

SETUP = """
import hook_targets
hook_targets.import_libraries()
net = nn.Linear(1, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
loader = DataLoader(torch.ones(8, 1), 2, num_workers=1)
child = multiprocessing.Process(target=int)
def fit():
    for x in loader:
        optimizer.zero_grad(); net(x).sum().backward(); optimizer.step()
def double(number):
    return 2 * number
fit()  # torch keeps a handler of SIGCHLD from its first workers on
"""
EVERYTHING = """
fit()
child = multiprocessing.Process(target=int)
child.start(), child.join()
with multiprocessing.get_context("spawn").Pool(1) as pool:
    pool.map(double, [1])
os.system("true")
"""
# Sends SIGINT at a chosen call or return in nbguard's code, so that no moment is left to chance.
AIMED = """
shell, aim, events = get_ipython(), 0, 0
def count(frame, event, argument):
    global events
    if "nbguard" in frame.f_code.co_filename or frame.f_code.co_name == "trigger":
        events += 1
        if events == aim:
            sys.setprofile(None), signal.raise_signal(signal.SIGINT)
def run_cell(source, *args, stock=shell.run_cell, **options):
    global events
    try:
        if source.endswith("# aimed"):
            events = 0
            sys.setprofile(count)
        return stock(source, *args, **options)
    finally:
        sys.setprofile(None)
shell.run_cell = run_cell
"""


@pytest.fixture
def kernel(start_kernel):
    """nbguard is not loaded yet."""
    kernel = start_kernel(load=False)
    kernel.write("hook_targets.py", Path(__file__).with_name("hook_targets.py").read_text("utf-8"))
    kernel.ok(SETUP)
    return kernel


def between_cells(kernel, expression):
    """Its value in a silent request, which is neither guarded nor recorded."""
    cell = Cell(kernel, f"print({expression})", silent=True).wait()
    assert cell.status == "ok", cell.error
    return ast.literal_eval(cell.stdout)


def targets(kernel, with_loaded=False):
    return between_cells(kernel, f"hook_targets.read({with_loaded})")


def test_after_a_cell_an_error_an_interrupt_and_unloading(kernel):
    never_loaded = targets(kernel, with_loaded=True)
    before = targets(kernel)
    kernel.ok("%load_ext nbguard")
    endings = {"pass": "", "1 / 0": "ZeroDivisionError", "signal.raise_signal(2)": "KeyboardInterrupt"}

    for flags, (ending, error) in zip(
        ["--workers 0", "--recover", "--checkpoint"], endings.items(), strict=True
    ):
        cell = kernel.run(f"%%guarded_train {flags}{EVERYTHING}{ending}")
        assert cell.error.partition(":")[0] == error
        assert targets(kernel) == before
        kernel.run(f"fit()\n{ending}")
        assert targets(kernel) == before

    kernel.ok("%unload_ext nbguard")
    assert targets(kernel, with_loaded=True) == never_loaded


def test_the_reading_sees_the_hooks_of_a_guard(kernel):
    before = targets(kernel)
    kernel.ok("%load_ext nbguard")

    during = ast.literal_eval(kernel.ok("%%guarded_train\nprint(hook_targets.read(False))").stdout)

    changed = {name for name in before if before[name] != during[name]}
    assert changed >= {"os:system", "torch.autograd:backward", "PYTHON_PATH", "STDERR", "STOP_SIGNAL"}


def test_unloading_inside_a_guarded_cell(kernel):
    never_loaded = targets(kernel, with_loaded=True)
    kernel.ok("%load_ext nbguard")

    kernel.ok("%%guarded_train\nfit()\n%unload_ext nbguard\nfit()")

    assert targets(kernel, with_loaded=True) == never_loaded


def test_a_wrapper_that_the_user_adds_on_top_survives_and_works(kernel):
    kernel.ok("%load_ext nbguard")
    kernel.ok("""
        %%guarded_train
        def on_top(below):
            def wrapper(*args, **kwargs):
                return below(*args, **kwargs)
            return wrapper
        mine = {}
        for owner, name in hook_targets.wrapped_places().values():
            mine[owner, name] = on_top(vars(owner)[name])
            setattr(owner, name, mine[owner, name])
    """)
    replaced = "[name for (owner, name), wrapper in mine.items() if vars(owner)[name] is not wrapper]"

    kernel.quiet(f"%%guarded_train{EVERYTHING}")
    assert between_cells(kernel, replaced) == []
    kernel.ok("%unload_ext nbguard")
    kernel.ok("fit(), os.system('true'), subprocess.run('true')")
    assert between_cells(kernel, replaced) == []


def test_a_wrapped_function_pickles_during_the_cell_and_after_it(kernel):
    kernel.ok("""
        import pickle
        def current():
            return {place: getattr(*where) for place, where in hook_targets.wrapped_places().items()}
        stock = current()
        %load_ext nbguard
    """)

    kernel.quiet("""
        %%guarded_train
        from os import system
        kept = current()
        during = pickle.dumps(kept)
        bare = (':_BaseDataLoaderIter', '._optimizer_step_code')
        public = [place for place in kept if not any(part in place for part in bare)]
    """)
    kernel.ok("%unload_ext nbguard")

    assert kernel.ok("system is os.system").result == "True"
    assert kernel.ok("bool(public)").result == "True"
    assert kernel.ok("pickle.loads(during) == stock").result == "True"
    assert (
        kernel.ok("all(pickle.loads(pickle.dumps(kept[at])) == stock[at] for at in public)").result == "True"
    )
    assert kernel.ok("kept['os:system']('exit 3') >> 8").result == "3"


@pytest.mark.slow
@pytest.mark.timeout(3000 if FULL else 240)
@pytest.mark.parametrize("magic", ["%%guarded_train\n", ""], ids=["magic", "auto"])
def test_an_interrupt_at_each_step_of_set_up_and_tear_down(kernel, magic):
    before = targets(kernel)
    kernel.ok("%load_ext nbguard")
    kernel.ok(AIMED + ("" if magic else "%nbguard auto"))
    for _ in range(2):
        kernel.ok(magic + "pass  # aimed")
    steps = int(kernel.ok("events").result)
    assert steps > 200
    middle = random.Random(0).sample(range(steps), steps if FULL else 40)

    for aim in sorted({*range(1, 60), *middle, *range(steps - 30, steps)}):
        kernel.ok(f"aim = {aim}")
        cell = kernel.start(magic + "pass  # aimed")
        cell.replies = False  # ipykernel sends none when the interrupt lands outside the cell's code
        assert not cell.wait().alarms
        assert (aim, targets(kernel)) == (aim, before)
        assert (aim, kernel.quiet("%%guarded_train\npass").report["state"]) == (aim, "finished")
