"""From a trace and an SLO to the cheapest deployments, in dollars."""
