import re

import pytest
from playwright.sync_api import expect

from tests.kernel import MIME, eventually
from tests.lab import NO_TORCH

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow, pytest.mark.sampled]

HEALTHY = """
%%guarded_train
loader = DataLoader(Rows(size=9000), batch_size=4, num_workers=2)
model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(40):
    for batch in loader:
        optimizer.zero_grad()
        (model(torch.ones(1)) - 3).square().sum().backward()
        optimizer.step()
        time.sleep(0.1)
"""
STUCK = """
%%guarded_train
def fetch():
    queue.Queue().get()
for batch in DataLoader(Rows(fetch), batch_size=4, num_workers=2): pass
"""
RANKS = """
%%guarded_train
import tempfile, torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"], store = "lo", tempfile.mkdtemp(dir=os.getcwd())
def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=2)
    for step, batch in enumerate(DataLoader(Rows(), num_workers=1)):
        if rank == 1 and step == 9:
            threading.Event().wait()
        dist.all_reduce(batch)
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""
WAITS = "%%guarded_train\nqueue.Queue().get()"
SLEEPS = "%%guarded_train\nwhile True: time.sleep(0.1)"
FROZEN = """
%%guarded_train
libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
for batch in DataLoader(Rows()):
    libc.pthread_mutex_lock(mutex)
"""
SEGFAULT = """
%%guarded_train
for step, batch in enumerate(DataLoader(Rows())):
    if step == 50:
        ctypes.string_at(0)
"""


def verdict(sidebar):
    return sidebar.get_by_role("status")


def saved_codes(tab, index):
    outputs = tab.save().cells[index].outputs
    return [[f["code"] for f in o.data[MIME]["findings"]] for o in outputs if MIME in o.get("data", {})]


def test_a_healthy_run_and_a_reload(open_tab, server):
    tab = open_tab(HEALTHY)
    sidebar = tab.open_sidebar()
    expect(verdict(sidebar)).to_contain_text("Not guarded")

    tab.run(1)

    expect(verdict(sidebar)).to_contain_text("Training")
    expect(sidebar.locator("tbody tr")).to_have_count(2)
    expect(sidebar.get_by_role("img", name=re.compile("Throughput over"))).to_be_visible()
    expect(sidebar.get_by_role("img", name=re.compile("Loss over"))).to_be_visible()
    expect(sidebar).to_contain_text(re.compile(r"about \d+ h.* leftepoch 1 of 40 · step \d+ of 2,250"))
    expect(tab.page.locator(".nbg-status")).to_contain_text("Training")
    expect(sidebar.locator("tbody tr").first).to_contain_text("MiB")
    assert [kernel["execution_state"] for kernel in server.request("api/kernels")[1]] == ["busy"]

    tab.save()
    tab.reload()
    sidebar = tab.open_sidebar()

    expect(sidebar).to_contain_text("of 2,250")
    sidebar.get_by_role("button", name="Stop the cell").click()
    expect(tab.output(1)).to_contain_text("the cell was stopped at")


def test_each_rank_shows_with_its_workers_until_the_cell_is_stopped(open_tab):
    tab = open_tab(RANKS)
    output, sidebar = tab.run(1), tab.open_sidebar()

    expect(verdict(sidebar)).to_contain_text("Stuck")
    expect(sidebar).to_contain_text("Rank 1 never came to all_reduce")
    expect(sidebar.get_by_role("heading", name="Rank 0: in all_reduce")).to_be_visible()
    expect(sidebar.locator("tbody tr")).to_have_count(2)
    sidebar.get_by_role("button", name="Stop the cell").click()
    expect(output).to_contain_text("TrainingStopped")


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_a_stuck_worker_is_stopped_from_the_keyboard(open_tab, app):
    tab = open_tab(STUCK, app=app)
    output, sidebar = tab.run(1), tab.open_sidebar()
    expect(verdict(sidebar)).to_contain_text("Stuck")
    expect(output).to_contain_text("Worker 1 is stuck on sample 21")
    expect(tab.page.locator(".Toastify__toast")).to_have_count(0)  # it would cover the card
    sidebar.get_by_role("button", name="Show stacks").click()
    expect(sidebar.locator(".nbg-outcome")).to_contain_text("in fetch: queue.Queue().get()")
    sidebar.get_by_role("button", name="Copy the report").click()
    eventually(lambda: "`worker-stuck`" in tab.page.evaluate("navigator.clipboard.readText()"))

    sidebar.focus()
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("Enter")

    expect(output).to_contain_text("TrainingStopped: Stopped at your request.")
    expect(verdict(sidebar)).to_contain_text("Idle")


def test_an_action_says_that_the_server_does_not_answer(open_tab):
    tab = open_tab(SLEEPS, first=NO_TORCH)
    tab.run(1)
    sidebar = tab.open_sidebar()
    expect(verdict(sidebar)).to_contain_text("Training")
    tab.page.route("**/nbguard/**", lambda route: route.abort())

    sidebar.get_by_role("button", name="Show stacks").click()

    expect(sidebar).to_contain_text("The Jupyter server does not answer. Check that it is still running")
    expect(sidebar).not_to_contain_text("Failed to fetch")


def test_the_palette_and_the_status_bar_follow_the_notebook_in_front(open_tab):
    other, front = open_tab(SLEEPS, first=NO_TORCH), open_tab(WAITS, first=NO_TORCH)
    running, stuck, sidebar = other.run(1), front.run(1), front.open_sidebar()
    sidebar.get_by_role("button", name=re.compile(f"{other.name}.*Training")).click()
    expect(sidebar.get_by_role("heading", name=other.name)).to_be_visible()
    expect(front.page.locator(".nbg-status")).to_contain_text("Stuck")

    front.command("nbguard:stop")

    expect(stuck).to_contain_text("TrainingStopped")
    expect(running).to_contain_text("nbguard: running")
    front.command("launcher:create")
    expect(front.page.locator(".nbg-status")).to_contain_text(front.name)
    assert front.page.evaluate("jupyterapp.commands.label('nbguard:stop')") == f"Stop the cell ({front.name})"


@pytest.mark.long
def test_recover_from_the_sidebar(open_tab):
    tab = open_tab("""
        %%guarded_train
        def fetch():
            if not os.path.exists("tried"):
                open("tried", "w").close()
                queue.Queue().get()
            return 21
        print("samples:", sum(map(len, DataLoader(Rows(fetch), batch_size=4, num_workers=2))))
    """)
    output, sidebar = tab.run(1), tab.page.locator("#nbguard-sidebar")
    tab.command("launcher:create")
    expect(tab.page.locator(".Toastify__toast")).to_contain_text("Worker 1 is stuck on sample 21")
    tab.page.keyboard.press("Control+Shift+C")
    tab.page.keyboard.type("Show the nbguard sidebar")
    expect(tab.page.locator(".lm-CommandPalette-item").first).to_contain_text("Show the nbguard sidebar")
    tab.page.keyboard.press("Enter")
    expect(sidebar).to_be_focused()

    sidebar.get_by_role("button", name="Recover").click()

    expect(verdict(sidebar)).to_contain_text("Idle")
    expect(sidebar).to_be_focused()
    tab.command("docmanager:open", path=tab.name)
    expect(output).to_contain_text("samples: 64")
    expect(output).to_contain_text("Replaced the workers")


def test_a_frozen_kernel_is_reported_and_its_restart_is_no_crash(open_tab):
    tab = open_tab(FROZEN, "%load_ext nbguard\n'loaded'")
    output, sidebar = tab.run(1), tab.open_sidebar()

    expect(verdict(sidebar)).to_contain_text("Frozen")
    expect(output).to_contain_text("libc.pthread_mutex_lock(mutex)")
    expect(sidebar.locator(".nbg-stale")).to_be_visible()
    assert saved_codes(tab, 1) == [["kernel-frozen"]]

    sidebar.get_by_role("button", name="Stop the cell").click()
    expect(sidebar.get_by_role("button", name="Interrupt")).to_be_visible()
    sidebar.get_by_role("button", name="Restart").click()
    tab.page.locator(".jp-Dialog").get_by_role("button", name="Restart").click()

    expect(verdict(sidebar)).to_contain_text("Not guarded")
    tab.await_kernel()
    expect(tab.run(2)).to_have_text(re.compile(r"^\W*\d*\W*'loaded'$"))


@pytest.mark.parametrize(
    ("options", "source", "words"),
    [
        ({"first": NO_TORCH}, "%%guarded_train\n\nctypes.string_at(0)", "> 3  ctypes.string_at(0)"),
        ({"app": "notebook"}, SEGFAULT, "batch 51 of 64"),
        ({"first": NO_TORCH}, "ctypes.string_at(0)", "> 1  ctypes.string_at(0)"),
    ],
    ids=["lab", "notebook", "unguarded"],
)
def test_a_segfault_is_explained_in_its_cell(open_tab, options, source, words):
    tab = open_tab(source, **options)
    output = tab.run(1)

    expect(output).to_contain_text("The kernel crashed with SIGSEGV")
    expect(output).to_contain_text(words)
    expect(output).not_to_contain_text("has changed")
    assert saved_codes(tab, 1) == [["kernel-crashed"]]


def test_why_is_an_unguarded_kernel_stuck(open_tab):
    tab = open_tab(STUCK.replace("%%guarded_train", "").replace("():", "():\n    print('here', flush=True)"))
    expect(tab.run(1)).to_contain_text("here")
    sidebar = tab.open_sidebar()

    sidebar.get_by_role("button", name="Why is this stuck?").click()

    expect(sidebar).to_contain_text("worker-stuck")
    expect(sidebar).to_contain_text("in fetch: queue.Queue().get()")
    tab.command("notebook:interrupt-kernel")
    expect(sidebar).not_to_contain_text("worker-stuck")

    expect(tab.output(1)).to_contain_text("KeyboardInterrupt")
    expect(sidebar).to_contain_text("No cell is running")
    sidebar.get_by_role("button", name="Why is this stuck?").click()
    expect(sidebar).to_contain_text("Nothing is running")


def test_markup_stays_text(open_tab):
    markup = "<img src=x onerror=document.title='run'>"
    tab = open_tab(f"""
        %%guarded_train --observe
        class Unsendable:
            def __reduce__(self):
                os.write(2, b"stderr {markup}\\n")
                raise ValueError("error {markup}")
        Rows.__name__ = "name {markup}"
        list(DataLoader(Rows(Unsendable), num_workers=1, collate_fn=list))
    """)
    output, sidebar = tab.run(1), tab.open_sidebar()

    for place in (output, sidebar):
        for source in ("stderr", "error", "name"):
            expect(place).to_contain_text(f"{source} {markup}")
        expect(place.locator("img")).to_have_count(0)
