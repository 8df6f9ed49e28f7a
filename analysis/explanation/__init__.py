"""Why an SLO was missed: when, for what cause, through whose load, and what would have prevented it."""
