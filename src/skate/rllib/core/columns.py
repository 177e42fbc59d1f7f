"""The keys of what a module takes and gives."""


class Columns:
    OBS = "obs"
    ACTIONS = "actions"
    ACTION_DIST_INPUTS = "action_dist_inputs"
    EMBEDDINGS = "embeddings"
