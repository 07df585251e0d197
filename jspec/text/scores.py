"""`LLM.score`, from encoded pairs to results."""

from collections.abc import Sequence

from jspec.engine import scoring
from jspec.engine.engine import Engine
from jspec.text.progress import progress_bar
from jspec.text.results import Score


def scores(engine: Engine, pairs: Sequence[scoring.Pair], progress: bool | None) -> list[Score]:
    results = {}
    with progress_bar(len(pairs), "pair", progress) as bar:
        for index, rating in engine.in_turn(scoring.rated(engine, pairs)):
            prompt, continuation = pairs[index]
            results[index] = Score(
                token_ids=continuation.tolist(),
                logprobs=rating.logprobs,
                is_greedy=rating.is_greedy,
                prompt_token_ids=prompt.tolist(),
                cached_tokens=rating.cached_tokens,
            )
            bar.update()
    return [results[index] for index in range(len(pairs))]
