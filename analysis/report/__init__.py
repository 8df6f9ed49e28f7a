"""One offline HTML page for an experiment, a plan, a run or a trace."""
