"""Running trials: the driver's loop, the resources that it holds, and the actor of a trial."""
