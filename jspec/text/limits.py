"""What one call may ask for. `docs/generate.md` lists these."""

MOST_SAMPLES = 2**16  # of one prompt
MOST_SAMPLES_IN_ALL = 2**22  # in a call with n
MOST_STOPS = 4096  # strings, or end tokens, of one prompt
MOST_STOP_CHARACTERS = 2**16  # in all the stop strings of one prompt
