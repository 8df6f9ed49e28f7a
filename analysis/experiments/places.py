from tracefit.replay.backends.backend import Session

Place = Session
