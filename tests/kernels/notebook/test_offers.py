"""What a card offers must work in the cell as it was written."""

import pytest

from nbguard.views.offers import MIME as PANEL
from tests.kernel import MIME

LOADER = "DataLoader(Rows(threading.Lock), batch_size=4, num_workers=2, collate_fn=list{})"
LOSES = LOADER.format("")


def no_workers(cell):
    return next(fix for fix in cell.finding["fixes"] if "num_workers=0" in fix["summary"])


def panel_of(cell):
    outputs = (message["content"].get("data", {}) for message in cell.messages)
    return next(data[PANEL] for data in outputs if PANEL in data)


@pytest.mark.parametrize(
    ("top", "fixed_top"),
    [
        (
            "%%guarded_train --timeout 77  # why\n%%time",
            "%%guarded_train --timeout 77 --workers 0  # why\n%%time",
        ),
        ("%%time\n%%guarded_train --workers 1", "%%time\n%%guarded_train --workers 0"),
        ("with nbguard.guard(timeout=77):", "%%guarded_train --workers 0\nwith nbguard.guard(timeout=77):"),
    ],
)
def test_the_fixed_cell_keeps_what_the_cell_had(kernel, top, fixed_top):
    body = f"\n  print(len(list({LOSES})))"

    fix = no_workers(kernel.run(top + body))

    assert fix["cell"] == fixed_top + body
    assert fix["code"] in fix["cell"].splitlines()
    assert kernel.quiet(fix["cell"]).stdout.startswith("16\n")


def test_the_fixed_cell_keeps_the_flags_of_auto(kernel):
    kernel.ok("%nbguard auto --timeout 77")
    fix = no_workers(kernel.run(f"list({LOSES})\nnbguard.run.current.guard.scene.options.timeout"))

    assert kernel.quiet(fix["cell"]).result == "77.0"
    kernel.ok("%nbguard off")


def test_a_block_that_sets_its_workers_is_told_to_change_them(kernel):
    cell = kernel.run(f"with nbguard.guard(workers=1):\n    list({LOSES})")

    assert no_workers(cell)["summary"].endswith("give nbguard.guard() workers=0")
    assert not panel_of(cell)["rerun"]


@pytest.mark.parametrize("making", ["iter({})", "(batch for loader in [{}] for batch in loader)"])
def test_no_rerun_for_an_iterator_of_an_earlier_cell(kernel, making):
    kernel.ok(f"batches = {making.format(LOSES)}")

    cell = kernel.run("%%guarded_train\nlen(list(batches))")

    assert "make its iterator again" in no_workers(cell)["summary"]
    assert "--workers" not in cell.text
    assert not panel_of(cell)["rerun"]
    # The same iterator, made by the cell itself, is made again by a rerun.
    own = kernel.run(f"%%guarded_train\nbatches = {making.format(LOSES)}\nlen(list(batches))")
    assert kernel.quiet(panel_of(own)["rerun"]).result == "16"


def test_a_rerun_does_without_the_persistent_workers_of_an_earlier_cell(kernel):
    kernel.ok(f"loader = {LOADER.format(', persistent_workers=True')}\nnext(iter(loader))")

    cell = kernel.run("%%guarded_train\nlen(list(loader))")

    assert kernel.quiet(panel_of(cell)["rerun"]).result == "16"


def test_the_widget_that_reruns_keeps_a_line_of_the_diagnosis(kernel):
    cell = kernel.run(f"%%guarded_train\nlist({LOSES});")
    title = cell.finding["title"]
    widgets = {
        message["content"]["comm_id"]: message["content"]["data"]["state"]
        for message in cell.messages
        if message["msg_type"] == "comm_open"
    }
    [button] = [key for key, state in widgets.items() if state.get("description", "").startswith("Rerun")]
    assert any(title in str(state.get("value")) for state in widgets.values())

    click = {"comm_id": button, "data": {"method": "custom", "content": {"event": "click"}}}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", click))
    cell.status = None
    cell.replies = False
    cell.wait()

    assert cell.report["state"] == "finished"
    assert cell.report["rerun_of"] == {"code": "batch-lost", "title": title}
    for kind in ("text/plain", "text/html"):
        assert f"{title} [batch-lost]" in cell.cards[-1][kind]
    assert kernel.ok("%nbguard report").cards[-1][MIME]["retold"]


def test_no_rerun_once_an_earlier_cell_has_broken_cuda(kernel):
    kernel.run("raise RuntimeError('CUDA error: an illegal memory access was encountered')")

    cell = kernel.run(f"%%guarded_train\nlist({LOSES})")

    assert not panel_of(cell)["rerun"]
    assert "Rerun with" not in cell.cards[-1]["text/html"]
    kernel.ok("nbguard.run.current.context_killed_by = ''")
