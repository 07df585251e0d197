"""What one request may ask for. `docs/serving.md` lists these."""

MOST_BODY_BYTES = 2**24
MOST_COMMAS = 2**21  # in a body
MOST_NESTINGS = 2**18  # its opening brackets and colons
MOST_SALT_CHARACTERS = 1024
MOST_CHOICES = 256  # `n` times the prompts
MOST_STOPS = 64  # strings, and likewise token ids
MOST_STOP_CHARACTERS = 1024  # of each
MOST_TOP_LOGPROBS = 256
MOST_PROMPT_LOGPROBS = 2**22  # of all its choices, the likeliest tokens' included
MOST_BAD_WORDS = 1024
MOST_LISTED_TOKENS = 2**18  # to allow, or to detokenize
MOST_BIASES = 1024
MOST_MESSAGES = 8192
MOST_TOOLS = 256
MOST_ALTERNATIVES = 2**16  # in the `choice` of `structured_outputs`
