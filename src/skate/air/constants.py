"""Names of files and of the metrics that every result has."""

TRAINING_ITERATION = "training_iteration"
TIMESTAMP = "timestamp"
TIME_THIS_ITER_S = "time_this_iter_s"

EXPR_PARAM_FILE = "params.json"
EXPR_RESULT_FILE = "result.json"
EXPR_PROGRESS_FILE = "progress.csv"
EXPR_ERROR_FILE = "error.txt"
EXPR_ERROR_PICKLE_FILE = "error.pkl"

AUTOMATIC_METRICS = frozenset(
    {
        TRAINING_ITERATION,
        TIMESTAMP,
        TIME_THIS_ITER_S,
        "checkpoint_dir_name",
        "config",
        "date",
        "done",
        "experiment_tag",
        "hostname",
        "iterations_since_restore",
        "node_ip",
        "pid",
        "should_checkpoint",
        "time_since_restore",
        "time_total_s",
        "trial_id",
    }
)
