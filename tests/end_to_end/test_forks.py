"""Every DataLoader forks."""

import os
import signal

import pytest

from tests.end_to_end.support import leased, listing
from tests.harness import until


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("kind=host,size=512MiB,reserve=0")


def test_two_hundred_forks_under_load_harm_nobody(daemon, start_worker):
    assert start_worker(daemon).run("""
        import threading
        from concurrent.futures import ThreadPoolExecutor

        held, done = store(4, MIB), threading.Event()

        def transfer():
            tensor = pattern(MIB, 5)
            while not done.is_set():
                assert torch.equal(mtier.offload(tensor, non_blocking=True).prefetch(), tensor)

        def call():
            while not done.is_set():
                mtier.banks()

        def use_mtier():
            tensor = pattern(MIB, 9)
            return torch.equal(mtier.offload(tensor, non_blocking=True).prefetch(), tensor)

        with ThreadPoolExecutor(2) as pool:
            load = [pool.submit(transfer), pool.submit(call)]
            ended = [succeeds(in_child(use_mtier if i % 4 == 0 else held.copy)) for i in range(200)]
            done.set()
        all(ended) and not any(each.result() for each in load) and whole(held)
    """)
    until(lambda: len(listing(daemon, "clients")) == 1)


def test_inherited_handles_raise_and_dropping_them_does_nothing(daemon, start_worker):
    assert start_worker(daemon).run("""
        held = store(3, MIB)

        def child():
            own = store(3, MIB, seed=50)
            new = pattern(MIB, 7)
            for use in (held[0].prefetch, held[0].as_tensor, lambda: held[1].copy_from(new)):
                try:
                    use()
                    return False
                except mtier.MTierInvalidArgumentError as error:
                    assert "fork" in str(error)
            held[0].free()
            held.clear()
            return whole(own, seed=50) and mtier.memory_allocated() == 3 * MIB

        succeeds(in_child(child)) and whole(held)
    """)


def test_child_reads_a_view_and_its_writes_stay_its_own(daemon, start_worker):
    assert start_worker(daemon).run("""
        held = store(1, MIB)
        view = held[0].as_tensor()
        child = in_child(lambda: torch.equal(view, pattern(MIB, 0)) and not view.zero_().any())
        succeeds(child) and whole(held)
    """)


@pytest.mark.parametrize("pooled", [False, True])
def test_childs_view_keeps_its_bytes_and_no_epoch_leaks(start_daemon, start_worker, pooled):
    assert start_worker(start_daemon("kind=host,size=16MiB,reserve=0")).run(f"""
        pool = mtier.PinnedMemoryPool(4 * MIB)

        def make(seed):
            if {pooled}:
                return pool.acquire(4 * MIB).copy_(pattern(4 * MIB, seed))
            return mtier.offload(pattern(4 * MIB, seed)).as_tensor()

        def drop(views):
            pool.release(views.pop()) if {pooled} else views.pop()

        def child():
            os.closerange(wait + 1, 1024)
            os.read(wait, 1)
            return torch.equal(views[0], pattern(4 * MIB, 1))

        ended = []
        for epoch in range(8):
            views, (wait, go) = [make(1)], os.pipe()
            worker = in_child(child)
            drop(views)
            drop([make(2)])
            os.write(go, b"!")
            ended.append(succeeds(worker))
        all(ended)
    """)


def test_parents_leases_end_though_its_idle_child_lives_on(daemon, start_worker):
    parent = start_worker(daemon)
    child = parent.run("import signal; held = store(4, MIB); in_child(signal.pause)")
    try:
        parent.kill()
        until(lambda: leased(daemon) == 0 and not listing(daemon, "clients"))
    finally:
        os.kill(child, signal.SIGKILL)


def test_data_loader_workers_read_views_and_offload_for_themselves(daemon, start_worker):
    assert start_worker(daemon).run("""
        table = mtier.offload(torch.arange(64).view(16, 4))

        class Rows(torch.utils.data.Dataset):
            view = table.as_tensor()

            def __len__(self):
                return 16

            def __getitem__(self, index):
                return mtier.offload(self.view[index]).prefetch()

        workers = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(Rows(), 4, **workers)
        torch.equal(torch.cat(list(loader)), table.prefetch())
    """)
