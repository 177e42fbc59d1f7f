"""The benchmark harness runs, and its arithmetic is right. Nothing here asserts a speed."""

import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
sys.path.insert(0, str(REPOSITORY))

from benchmarks.catalog import CASES, program_cases, select  # noqa: E402
from benchmarks.report import render  # noqa: E402
from benchmarks.results import Results  # noqa: E402


def run_harness(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--runs", "1", "--seconds", "0.01", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


def rows(markdown):
    """The cells of every table line, without the case's title."""
    lines = [line.split("|")[2:-1] for line in markdown.splitlines() if line]
    table_rows = [[cell.strip() for cell in line] for line in lines]
    return [row for row in table_rows if row[0] not in ("skate", "Against") and "---" not in row[0]]


def results_of(**costs_by_case):
    results = Results()
    for case, costs_by_engine in costs_by_case.items():
        for engine, costs in costs_by_engine.items():
            for cost in costs:
                results.add(case, engine, cost)
    return results


def table_of(cases=CASES, **costs_by_case):
    return rows(render(list(cases), results_of(**costs_by_case)))


def test_ratio_is_the_median_of_each_runs_own_ratio():
    results = results_of(case={"skate": [1, 2, 10], "ray": [30, 10, 200]})
    assert results.ratio("case", "ray") == 20  # The ratio of the medians would be 15.


def test_a_failed_run_does_not_shift_the_pairs():
    results = results_of(case={"skate": [1, 2, 4], "ray": [None, 20, 40]})
    assert results.ratio("case", "ray") == 10


def test_a_rate_and_a_duration_both_count_faster_as_better():
    assert table_of(
        task_round_trip={"skate": [50e-6], "ray": [2e-3]},
        task_many={"skate": [1e-4], "ray": [1e-3]},
    ) == [["50 µs", "2 ms", "40x", "20x", "yes"], ["10,000/s", "1,000/s", "10x", "20x", "**no**"]]


def test_a_target_is_not_met_if_skate_failed_in_any_run():
    (row,) = table_of(fib_7={"skate": [1, None], "ray": [100, 100]})
    assert row == ["1 s (1 failed)", "100 s", "100x", "20x", "**no**"]


@pytest.mark.parametrize(("copy", "verdict"), [(0.95, "yes, against memory copy"), (0.8, "**no**")])
def test_a_large_put_may_reach_either_target(copy, verdict):
    against_ray, _ = table_of(put_1gb={"skate": [1], "ray": [1.5], "copy": [copy]})
    assert against_ray[-1] == verdict


@pytest.mark.parametrize(("cost", "verdict"), [(600, "yes"), (1200, "**no**"), (None, "**no**")])
def test_a_ceiling_bounds_skates_own_figure(cost, verdict):
    (row,) = table_of(queued_memory_1m={"skate": [cost]})
    assert row[-2:] == ["at most 1,000 B", verdict]


def test_tls_is_shown_beside_a_cluster_case_and_takes_no_part_in_its_ratio():
    assert table_of(node_kill={"skate": [1], "ray": [6], "tls": [2]}) == [
        ["1 s", "6 s", "6x", "5x", "yes", "2 s"]
    ]


def test_an_engine_that_the_machine_refuses_is_left_out_with_the_reason():
    refusing = "sh -c 'echo namespaces are not permitted; exit 1'"
    finished = run_harness("--engines", "tls", "--cases", "cluster_start", "--wrapper", refusing)
    assert finished.returncode == 0
    assert finished.stdout == "No figures for skate with TLS: namespaces are not permitted\n"


def test_programs_are_summed_up_by_geometric_mean_and_minimum(tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).touch()
    *_, mean, minimum = table_of(
        program_cases(tmp_path),
        program_a={"skate": [1], "ray": [32]},
        program_b={"skate": [2], "ray": [1]},
    )
    assert mean[-3:] == ["4x", "3x", "yes"]
    assert minimum[-3:] == ["0.5x", "1x", "**no**"]


def test_cases_are_chosen_by_name_pattern_or_group():
    chosen = select(list(CASES), ["get_small", "async_*", "idle"])
    names = [case.name for case in chosen]
    assert names == ["async_round_trip", "async_many", "get_small", "idle_memory"]
    with pytest.raises(ValueError, match="'typo'"):
        select(list(CASES), ["typo"])


def test_a_short_run_on_skate_gives_a_figure_for_each_case():
    cases = ["task_round_trip", "actor_many", "get_small", "whole_process", "fib_7"]
    cases += ["remote_actor_many", "cluster_start"]
    finished = run_harness("--engines", "skate", "--cases", *cases)
    assert finished.returncode == 0, finished.stderr
    assert [row[0][0].isdigit() for row in rows(finished.stdout)] == [True] * len(cases)


def test_a_broken_peer_loses_only_its_own_figures(tmp_path):
    finished = run_harness(
        *("--engines", "mpire", "pool", "--cases", "task_many"),
        *("--python", f"mpire={tmp_path / 'missing'}"),
    )
    assert finished.returncode == 1
    mpire, pool = rows(finished.stdout)
    assert mpire[2] == "failed"
    assert pool[2].endswith("/s")


def test_a_program_that_fails_or_hangs_after_printing_its_time_has_no_figure(tmp_path):
    endings = {"a_fails": "assert False", "b_hangs": "time.sleep(60)", "c_passes": ""}
    for name, ending in endings.items():
        source = f"import time\nprint('seconds=2', flush=True)\n{ending}"
        (tmp_path / f"{name}.py").write_text(source)
    finished = run_harness(
        *("--engines", "skate", "--cases", "programs", "--programs", tmp_path, "--timeout", "3")
    )
    assert [row[0] for row in rows(finished.stdout)] == ["failed", "failed", "2 s"]
