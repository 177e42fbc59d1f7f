"""The trials of `tune_trials.py` in Optuna: two forked processes that share a journal file."""

import multiprocessing
import tempfile
import time

import optuna
from measure import CPUS, run_cases
from optuna.storages.journal import JournalFileBackend, JournalStorage

REPORTS = 10


def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    for step in range(1, REPORTS + 1):
        trial.report(x * step, step)
    return x * REPORTS


def open_study(folder):
    return optuna.create_study(
        study_name="benchmark",
        storage=JournalStorage(JournalFileBackend(f"{folder}/study.log")),
        sampler=optuna.samplers.RandomSampler(),
        load_if_exists=True,
    )


def work(folder, trials):
    open_study(folder).optimize(objective, n_trials=trials)


def tune_reuse(trials=300):
    with multiprocessing.get_context("fork").Pool(CPUS) as pool:
        for count in (CPUS, trials):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                study = open_study(folder)
                pool.starmap(work, [(folder, count // CPUS)] * CPUS)
                done = study.get_trials(deepcopy=False)
                assert len(done) == count
                assert all(trial.value == trial.params["x"] * REPORTS for trial in done)
                seconds = time.perf_counter() - start
    return seconds / trials


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    run_cases(tune_reuse)
