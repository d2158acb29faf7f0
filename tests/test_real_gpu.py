"""The real things, on a real GPU. Each test has a kernel of its own, since most end its CUDA context."""

import functools
import subprocess
import sys

import pytest

from tests.kernels.checkpoint.trainings import BUILD, SHAPES

pytestmark = pytest.mark.gpu


@functools.cache
def has_gpu():
    return subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]) == 0


@pytest.fixture
def kernel(start_kernel):
    if not has_gpu():
        pytest.skip("no CUDA device")
    return start_kernel()


def test_a_healthy_run_shows_its_gpu(kernel):
    cell = kernel.quiet(
        "%%guarded_train\nfor x in DataLoader(Rows()): time.sleep(0.05); x.cuda().sum().item()"
    )

    assert cell.report["gpus"][0]["memory_total"]


@pytest.mark.parametrize(
    ("layer", "step", "code"),
    [
        ("nn.Embedding(10, 4)", "model(y)", "index-out-of-range"),
        ("nn.Linear(4, 10)", "nn.functional.cross_entropy(model(x), y)", "label-out-of-range"),
    ],
)
def test_a_bad_sample_and_the_dead_context(kernel, layer, step, code):
    cell = kernel.run(f"""
        %%guarded_train
        model, ids = {layer}.cuda(), torch.randint(0, 10, (900,))
        ids[613] = 17
        for x, y in DataLoader(TensorDataset(torch.randn(900, 4), ids), 16):
            x, y = x.cuda(), y.cuda()
            {step}
    """)

    assert (cell.finding["code"], cell.finding["samples"], cell.finding["restart"]) == (code, [613], True)
    assert "earlier error" in kernel.run("%%guarded_train\ntorch.ones(1).cuda()").finding["title"]


def test_out_of_memory_and_freeing_it(kernel):
    cell = kernel.run("""
        %%guarded_train
        def fill():
            kept = []
            while True: kept.append(torch.empty(2**28, device="cuda"))
        fill()
    """)

    assert cell.finding["code"] == "gpu-out-of-memory"
    assert "GiB of GPU memory" in kernel.ok("%nbguard free").stdout


def test_an_illegal_access(kernel):
    cell = kernel.run("""
        %%guarded_train
        x = torch.ones(2**24, device="cuda")
        torch.cuda.caching_allocator_delete(x.data_ptr())
        torch.cuda.empty_cache()
        x.add_(1)
        torch.cuda.synchronize()
    """)

    assert (cell.finding["code"], cell.finding["restart"]) == ("cuda-fault", True)


def test_a_kernel_that_spins(kernel):
    cell = kernel.start("%%guarded_train\ntorch.cuda._sleep(2 * 10**11)\ntorch.cuda.synchronize()")

    assert cell.wait_for_alarm().alarms == {"gpu-stuck"}


@pytest.mark.linux
def test_cuda_in_a_forked_worker(kernel):
    cell = kernel.run("""
        %%guarded_train
        torch.ones(1).cuda()
        list(DataLoader(Rows(lambda: torch.ones(1).cuda()), num_workers=1, multiprocessing_context="fork"))
    """)

    assert cell.finding["code"] == "cuda-in-worker"


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_is_found_with_no_wait_for_the_gpu(kernel, scaled):
    cell = kernel.ok(f"""
        %%guarded_train
        model, x = nn.Linear(4, 1).cuda(), torch.randn(900, 4)
        x[613, 2] = torch.nan
        scaler = torch.amp.GradScaler(enabled={scaled})
        for batch in DataLoader(x, 16):
            loss = model(batch.cuda()).mean()
            torch.cuda.set_sync_debug_mode("error")
            scaler.scale(loss).backward()
            torch.cuda.set_sync_debug_mode("default")
    """)

    assert (cell.finding["code"], cell.finding["samples"], cell.report["notices"]) == (
        "loss-not-finite",
        [613],
        [],
    )
    assert "step 39" in cell.finding["title"]


def test_a_resume_agrees_with_the_saved_run(kernel):
    kernel.ok(BUILD + "stock_build = build")
    body = SHAPES["an epoch function"]
    on_the_gpu = "stock_build(); model.cuda(); model.register_forward_pre_hook(lambda _, x: x[0].cuda());"
    on_the_gpu += "model.register_forward_hook(lambda _, x, y: y.cpu()); os.environ['WAITS'] = 'yes'"
    expected = kernel.ok(f"{on_the_gpu}{body}history").result
    kernel.ok(on_the_gpu), kernel.ok("plan(20)")
    kernel.run(f"%%guarded_train --checkpoint-every 0.0001{body}")
    kernel.ok(on_the_gpu)

    cell = kernel.quiet(f"%%guarded_train --resume{body}")

    assert cell.report["checkpoint"]["resumed_at"] == 19
    assert kernel.ok(f"np.allclose(history, {expected}, rtol=1e-3)").result == "True"
