import pytest

import zckpt
from zckpt.engine.tier.ledger import LEDGER, Entry, Ledger, choose, read_ledger, write_ledger
from zckpt.storage import locate


def run_with(step, directory=None):
    return Ledger.of_new_run(directory).for_new_job(directory).adding(Entry(step, f"id of {step}"))


def test_no_damage_to_a_ledger_reads_as_another_ledger(tmp_path):
    folder, ledger = locate(tmp_path), run_with(7)
    assert read_ledger(folder) is None
    write_ledger(folder, ledger)
    assert read_ledger(folder) == ledger
    data = (tmp_path / LEDGER).read_bytes().rstrip()
    for place in range(len(data)):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            (tmp_path / LEDGER).write_bytes(damaged)
            with pytest.raises((zckpt.CorruptCheckpointError, zckpt.UnsupportedVersionError)):
                read_ledger(folder)


def test_a_later_job_rules_over_a_node_that_saved_more_before_it():
    common = run_with(1)
    away = common.adding(Entry(2, "old")).adding(Entry(3, "old"))
    later = common.for_new_job(None).adding(Entry(2, "new"))
    assert choose({"a": away, "b": later, "c": away}, None, None) == later


def test_the_directory_tells_which_run_is_meant():
    own, other = run_with(1, "/run"), run_with(9, "/run")
    newer = own.adding(Entry(2, "two"))
    assert choose({"a": other, "b": other, "c": newer}, own, "/run") == newer
    assert choose({"a": other}, own, "/run") == own
    assert choose({"a": run_with(9, "/other"), "b": own}, None, "/run") == own
    assert choose({"a": run_with(9, "/other")}, None, "/run") is None


def test_a_choice_that_nothing_decides_is_refused():
    with pytest.raises(zckpt.CheckpointError, match=r"2 different runs.*steps \[1\] in a; steps \[9\] in b"):
        choose({"a": run_with(1), "b": run_with(9)}, None, None)
    for saved_with, given in [(None, "/run"), ("/run", None)]:
        with pytest.raises(zckpt.CheckpointError, match="To continue that run, pass the same"):
            choose({"a": run_with(1, saved_with)}, None, given)
