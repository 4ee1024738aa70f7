"""One ordinary checkpoint from the folders of a run's nodes, in one process and without a job."""
