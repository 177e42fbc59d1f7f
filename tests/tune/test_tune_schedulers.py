"""Schedulers and stoppers on made-up histories."""

import copy
import math
import pickle
import random
from pathlib import Path

import pytest
from tune_support import Simulation

from skate import tune
from skate.tune import stopper
from skate.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
)


def grid(*values):
    return {"x": tune.grid_search(values)}


def flat(config, before):
    return config["x"]


def rising(config, before):
    return before + config["x"]


def pbt(**settings):
    defaults = {"perturbation_interval": 2, "hyperparam_mutations": {"x": tune.uniform(0, 1)}}
    return PopulationBasedTraining("training_iteration", **defaults | settings)


def test_asha_keeps_those_above_the_cutoff_of_each_rung():
    scheduler = ASHAScheduler(max_t=8, reduction_factor=2)
    # The fourth beats the median at rung 1, which is 2, but not that at rung 2, which is 2.5.
    history = Simulation(scheduler, grid(2, 1, 3, 2.2, 9), flat, steps=100).run()
    assert history.iterations() == [8, 1, 8, 2, 8]


def test_asha_spares_trials_in_their_grace_period():
    scheduler = ASHAScheduler(max_t=12, grace_period=3, reduction_factor=2)
    assert Simulation(scheduler, grid(2, 1), flat, steps=100).run().iterations() == [12, 3]


@pytest.mark.parametrize(
    "scheduler",
    [
        ASHAScheduler(max_t=9, reduction_factor=3),
        MedianStoppingRule("training_iteration", grace_period=1, min_samples_required=1),
    ],
)
def test_nan_is_stopped_and_does_not_raise_the_bar(scheduler):
    history = Simulation(scheduler, grid(2, math.nan, 2), flat, steps=9).run()
    assert history.iterations() == [9, 1, 9]


@pytest.mark.parametrize("slots", [1, 3, 50])
def test_hyperband_gives_each_bracket_its_budget(slots):
    history = Simulation(HyperBandScheduler(max_t=9), grid(*range(17)), flat, steps=100)
    assert history.run(slots).iterations() == [
        *(9, 9, 9),
        *(3, 3, 3, 9, 9),
        *(1, 1, 1, 1, 1, 1, 3, 3, 9),
    ]


def test_hyperband_halves_a_bracket_that_never_fills():
    history = Simulation(HyperBandScheduler(max_t=9), grid(*range(6)), flat, steps=100)
    assert history.run(2).iterations() == [9, 9, 9, 3, 3, 9]


def test_median_rule_compares_the_best_score_with_running_means():
    scheduler = MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=2)
    history = Simulation(scheduler, grid(4, 6, 4.5, 5), flat, steps=6).run(slots=4)
    # The first two never have enough others ahead of them. The medians for the rest are 5 and 4.5.
    assert history.iterations() == [6, 6, 2, 6]


@pytest.mark.parametrize("synch", [False, True])
@pytest.mark.parametrize("slots", [1, 4])
def test_pbt_lifts_the_worst_trial_to_the_best(synch, slots):
    scheduler = pbt(synch=synch, resample_probability=0, perturbation_factors=(1, 1))
    history = Simulation(scheduler, grid(1.0, 0.5, 0.4, 0.01), rising, steps=20).run(slots)
    assert history.iterations() == [20] * 4
    assert history.table.trials[3].config == {"x": 1.0}
    assert history.table.trials[3].last_result["score"] == 20


@pytest.mark.parametrize("slots", [1, 2, 5])
@pytest.mark.parametrize("change", [0, -1])
def test_pbt_ends_although_scores_do_not_rise(slots, change):
    history = Simulation(pbt(), grid(*range(5)), lambda _, before: before + change, steps=9)
    assert history.run(slots).iterations() == [9] * 5


def test_pbt_explores_lists_by_neighbours_and_keeps_types():
    mutations = {"size": [8, 16, 32, 64], "net": {"layers": tune.randint(1, 99)}}
    scheduler = pbt(hyperparam_mutations=mutations, resample_probability=0)
    config = {"size": 16, "net": {"layers": 10}, "other": 1}
    explored = [scheduler.explore(config) for _ in range(60)]
    assert {each["size"] for each in explored} == {8, 32}
    assert {each["net"]["layers"] for each in explored} == {8, 12}
    assert config == {"size": 16, "net": {"layers": 10}, "other": 1}


def test_pbt_draws_what_the_space_leaves_out():
    history = Simulation(pbt(), {}, rising, steps=3, samples=2).run()
    assert all(0 <= trial.evaluated_params["x"] <= 1.2 for trial in history.table.trials)


def test_a_synchronous_round_ends_although_a_trial_failed_as_it_paused():
    history = Simulation(pbt(synch=True, perturbation_interval=1), grid(1.0, 0.5), rising, steps=4)
    trial = history.start_and_report(checkpoint="checkpoint_000000")
    history.experiment.fail(trial, "lost", b"", node_was_lost=True)
    assert history.run().iterations() == [4, 4]


@pytest.mark.parametrize("checkpoint", [None, "checkpoint_000000"])
def test_a_stopped_trial_runs_again_only_if_its_last_checkpoint_was_lost(checkpoint):
    history = Simulation(ASHAScheduler(max_t=8), grid(2, 1), flat, steps=100).run(turns=8)
    trial = history.start_and_report(checkpoint)
    history.experiment.resume(unfinished=True, errored=False, restart_errored=False)
    assert trial.is_finished() == bool(checkpoint)
    assert history.run().iterations() == [8, 1] and trial.checkpoint


def test_a_scheduler_has_its_say_although_a_callback_fails():
    history = Simulation(ASHAScheduler(max_t=1), grid(1), flat, steps=100)
    history.experiment.observe = lambda event: event[0] == "report" and 1 / 0
    with pytest.raises(ZeroDivisionError):
        history.start_and_report(checkpoint=None)
    assert history.experiment.unsaved[-1] == ("order", "run_00000", "STOP")


SCHEDULERS = {
    "asha": lambda: ASHAScheduler(max_t=9, reduction_factor=2, brackets=2),
    "hyperband": lambda: HyperBandScheduler(max_t=9),
    "median": lambda: MedianStoppingRule("training_iteration", grace_period=2),
    "pbt": pbt,
    "synchronous pbt": lambda: pbt(synch=True),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("seed", range(8))
def test_an_experiment_replayed_from_any_point_ends_as_if_never_stopped(name, seed):
    rng = random.Random(seed)
    space, slots = grid(*(rng.random() for _ in range(14))), rng.randint(1, 4)
    whole, resumed = (Simulation(SCHEDULERS[name](), space, rising, steps=9) for _ in range(2))
    whole.run(slots, turns=rng.randint(1, 25))
    resumed.experiment.replay(copy.deepcopy(whole.experiment.unsaved), heard_by_searcher=0)
    if "pbt" in name:
        state = whole.experiment._scheduler._rng.getstate()
        resumed.experiment._scheduler._rng.setstate(state)
    outcomes = [
        [(trial.config, trial.last_result["score"]) for trial in each.run(slots).table.trials]
        for each in (whole, resumed)
    ]
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_failures_and_restores_at_random_leave_no_trial_waiting(name):
    for seed in range(20):
        check_stormy_experiment(SCHEDULERS[name], random.Random(seed))


def check_stormy_experiment(make_scheduler, rng):
    def is_cut_off(trial):
        if (fate := rng.random()) < 0.1:
            history.experiment.fail(trial, "lost", b"", node_was_lost=fate < 0.05)
        return fate < 0.1

    def is_last_word(trial):
        return True

    space, slots, journal = grid(*(rng.random() for _ in range(10))), rng.randint(1, 4), []
    for is_last_driver in (False, False, False, True):
        history = Simulation(make_scheduler(), space, rising, steps=9)
        history.experiment.replay(copy.deepcopy(journal), heard_by_searcher=0)
        history.experiment.resume(True, rng.random() < 0.5, rng.random() < 0.3)
        history.run(slots, 1000 if is_last_driver else rng.randint(0, 12), is_cut_off)
        history.run(slots, 1, is_last_word)
        journal += history.experiment.unsaved
    assert len(history.table.terminated) + len(history.table.failed) == 10


def test_schedulers_and_stoppers_stored_in_format_1_decide_as_new_ones():
    def outcome(scheduler, rule):
        history = Simulation(scheduler, grid(*range(1, 9)), flat, steps=9, stopper=rule)
        return history.run(slots=2).iterations()

    stored = pickle.loads(Path(__file__).with_name("format_1_rules.pkl").read_bytes())
    for name, make in SCHEDULERS.items():
        assert outcome(stored[name], None) == outcome(make(), None)
    assert outcome(FIFOScheduler(), stored["stoppers"]) == [4] * 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ASHAScheduler(mode="best"), "use 'min' or 'max'"),
        (lambda: ASHAScheduler(grace_period=200), "at most max_t"),
        (lambda: HyperBandScheduler(reduction_factor=1), "above 1"),
        (lambda: PopulationBasedTraining(), "needs hyperparam_mutations"),
        (lambda: ASHAScheduler().set_search_properties(None, None), "needs a metric and a mode"),
        (lambda: ASHAScheduler(metric="a").set_search_properties("b", "max"), "in one place"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def verdicts(rule, values):
    return [rule("t", {"score": v, "training_iteration": i}) for i, v in enumerate(values, 1)]


def test_trial_plateau_stopper_waits_for_the_threshold():
    values = [1, 1, 1, 5, 5, 5]
    plain = stopper.TrialPlateauStopper("score", num_results=3, grace_period=3)
    assert verdicts(plain, values) == [False, False, True, False, False, True]
    picky = stopper.TrialPlateauStopper("score", 0.01, 3, 3, metric_threshold=4, mode="max")
    assert verdicts(picky, values) == [False] * 5 + [True]


def test_experiment_plateau_stopper_has_patience_and_ignores_nan():
    rule = stopper.ExperimentPlateauStopper("score", top=2, mode="max", patience=2)
    assert verdicts(rule, [math.nan, math.nan, 7, 7, 1]) == [False] * 4 + [True]
    assert rule.stop_all()


def test_combined_stoppers_stop_at_the_first():
    rule = stopper.CombinedStopper(
        stopper.MaximumIterationStopper(4), stopper.FunctionStopper(lambda _, r: r["score"] > 5)
    )
    history = Simulation(FIFOScheduler(), grid(1, 3), rising, steps=9, stopper=rule)
    assert history.run().iterations() == [4, 2]
