"""The communicator itself, on enough ranks for a tree with three levels: 0 above 1 and 2, and 3 to 6 below those."""

import os
import resource
import signal
import socket
import threading
import time

import numpy as np
import psutil
import pytest
import torch.distributed as dist

from tests.support.ranks import Died, join_fake_group, on_ranks, outcomes
from tests.torch.ranks.test_rank_faults import TIMEOUT, blamed, die, error_of, wait_for
from zckpt import threads
from zckpt.engine.ranks.team import Team
from zckpt.torch.ranks import channel, gloo
from zckpt.torch.ranks.meeting import Meeting
from zckpt.torch.runtime import TorchRuntime

RANKS = 7


def new_team(timeout=3600):
    return Team(TorchRuntime().communicator(None, timeout))


def meet(team):
    team.each("meet", lambda: None)
    return team


def test_votes_and_transfers_arrive_whole_and_in_order_and_ranks_count_their_neighbours():
    def job(rank):
        os.environ.pop("LOCAL_WORLD_SIZE", None)
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        assert threads.local_ranks() == 1
        communicator = new_team().communicator
        for length in (0, 1016, 1017, 100_000):
            gathered = communicator.gather(bytes([rank]) * length, "up")
            assert gathered == ([] if rank else [bytes([one]) * length for one in range(RANKS)])
            assert communicator.broadcast(bytes([rank + 1]) * length, "down") == b"\1" * length
        assert threads.local_ranks() == RANKS
        # Around a ring, every rank's first transfer is with a rank that has not come to it yet.
        after, before = (rank + 3) % RANKS, (rank - 3) % RANKS
        received = [bytearray(2) for _ in range(3)]
        transfers = [communicator.send(memoryview(bytearray([rank, number])), after) for number in range(3)]
        transfers += [communicator.receive(memoryview(into), before) for into in received]
        for transfer in reversed(transfers):
            transfer.wait()
        assert received == [bytes([before, number]) for number in range(3)]

    on_ranks(RANKS, job)


def test_late_ranks_are_named_and_not_those_above_them():
    def job(rank):
        meet(new_team())
        error = None if rank in (4, 5) else error_of(meet, new_team(TIMEOUT))
        dist.barrier()
        meet(new_team())
        return error

    assert [blamed(error) for error in on_ranks(RANKS, job) if error] == ["rank 4, rank 5"] * 5


def test_a_transfer_with_a_rank_that_abandons_or_dies_before_it_connects_is_an_error():
    def job(rank):
        def trade(team, leave):
            if rank == 6:
                return leave()
            if rank == 3:
                return error_of(team.communicator.receive(memoryview(bytearray(1)), 6).wait)
            return error_of(meet, team)

        team = meet(new_team())
        dist.barrier()
        abandoned = trade(team, team.communicator.abandon)
        dist.barrier()
        team = meet(new_team())
        dist.barrier()
        return abandoned, trade(team, die)

    *found, dead = outcomes(RANKS, job)
    assert dead == Died(-signal.SIGKILL)
    for abandoned, died in found:
        assert "interrupted on rank 6" in str(abandoned)
        assert blamed(died) == "rank 6"


@pytest.mark.parametrize("culprit", [0, 1], ids=["sender", "receiver"])
def test_a_death_in_the_middle_of_a_transfer_is_noticed_without_waiting_for_the_timeout(tmp_path, culprit):
    size = 256 << 20

    def job(rank):
        # The receiver's memory is a file, so that the culprit can see how far the bytes have come.
        arrived = np.memmap(tmp_path / "arrived", "uint8")
        data = np.zeros(size, "uint8")
        data[0] = 1
        team = meet(new_team())
        start = team.communicator.receive if rank else team.communicator.send
        transfer = start(memoryview(arrived if rank else data), 1 - rank)
        while rank == culprit:
            if arrived[0]:
                die()
        return error_of(lambda: (transfer.wait(), meet(team)))

    with open(tmp_path / "arrived", "wb") as file:
        file.truncate(size)
    assert blamed(outcomes(2, job)[1 - culprit]) == f"rank {culprit}"


def test_a_rank_without_descriptors_is_named_with_the_remedy_and_recovers():
    def job(rank):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        held = []
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
            with pytest.raises(OSError, match="Too many"):
                held.extend(iter(lambda: os.open(os.devnull, os.O_RDONLY), None))
            os.close(held.pop())  # for the store, which is a file
        error = error_of(meet, new_team())
        for descriptor in held:
            os.close(descriptor)
        dist.barrier()
        meet(new_team())
        return str(error)

    (error,) = set(on_ranks(3, job))
    assert error.startswith("On rank 1:")
    assert "ulimit -n" in error


def test_a_rank_that_waits_for_another_hears_ctrl_c(tmp_path):
    def job(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        team = meet(new_team())
        dist.barrier()
        if rank:
            wait_for(tmp_path / "heard")
            return str(error_of(meet, team))

        def press():
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            team.each("wait", threading.Thread(target=press).start)
        (tmp_path / "heard").touch()

    assert "interrupted on rank 0" in on_ranks(2, job)[1]


def test_the_network_is_not_timed_until_both_ranks_have_read_the_store():
    store = dist.HashStore()
    quick, slow = (Meeting(store, threading.Event(), 0.1) for _ in range(2))
    quick.set("0", b"here")
    slow.set("1", b"there")
    assert quick.get("1") == b"there"
    assert [quick.seconds_since(), quick.seconds_since()] == [0, 0]
    assert slow.get("0") == b"here"
    quick.seconds_since()
    time.sleep(0.01)
    assert quick.seconds_since() >= 0.01


def test_a_rank_that_can_start_no_thread_votes_and_gives_up_on_a_rank_that_never_connects():
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    def job(rank):
        threading.Thread.start = refuse
        meet(new_team())
        dist.barrier()
        if rank == 1:
            return blamed(error_of(new_team(0.2).communicator.send, memoryview(bytearray(1)), 2))

    assert on_ranks(3, job) == [None, "rank 2", None]


def test_a_rank_that_has_often_waited_probes_less_often(tmp_path):
    def job(rank):
        gloo._PROBE_SECONDS, gloo._MAX_PROBE_SECONDS, gloo._PROBES_PER_SECOND_OF_PAUSE = 0, 3600, 1e-6
        meet(new_team())
        edges = channel.channel_of(dist.group.WORLD, "main").edges
        if rank:
            new_team().each("first wait", lambda: wait_for(tmp_path / "probed"))
            return new_team().each("second wait", lambda: time.sleep(0.3))

        def tell():
            while not edges.probes:
                time.sleep(0.01)
            (tmp_path / "probed").touch()

        new_team().each("first wait", threading.Thread(target=tell).start)
        before = edges.probes
        new_team().each("second wait", lambda: None)
        return edges.probes - before

    assert on_ranks(2, job)[0] == 0


def test_a_forked_child_can_exit_and_leaves_the_connections_working():
    def job(rank):
        meet(new_team())
        child = os.fork()
        if not child:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            channel._channels.clear()  # as the interpreter does at its exit
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        meet(new_team())
        return status

    assert on_ranks(2, job) == [0, 0]


def test_a_rank_that_finds_the_store_gone_with_rank_0_points_to_that_ranks_error(tmp_path):
    def job(rank):
        listener = None if rank else socket.create_server(("127.0.0.1", 0))
        if listener:
            (tmp_path / "port").write_text(str(listener.getsockname()[1]))
            (tmp_path / "listening").touch()
        wait_for(tmp_path / "listening")
        options = {"is_master": True, "master_listen_fd": listener.detach()} if listener else {}
        join_fake_group(dist.TCPStore("127.0.0.1", int((tmp_path / "port").read_text()), 2, **options), rank, 2)
        leader = new_team().lead("meet", os.getpid, decision=int)
        if rank == 0:
            die()
        while psutil.pid_exists(leader):
            time.sleep(0.01)
        return str(error_of(meet, new_team()))

    error = outcomes(2, job, backend=None)[1]
    assert error.startswith("Lost rank 0")
    assert "if it raised an error, that names the cause" in error
