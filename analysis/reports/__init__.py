"""One offline page, or its summary in Markdown, for an experiment, a plan, an incident, a run or a trace."""
