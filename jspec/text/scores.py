"""`LLM.score`, from encoded pairs to results."""

from collections.abc import Iterator, Sequence

from jspec.engine.scoring import Pair, ScoreRequest, score_requests
from jspec.text.client import Client, by_length
from jspec.text.progress import progress_bar
from jspec.text.results import Score


def scores(client: Client, pairs: Sequence[Pair], progress: bool | None) -> list[Score]:
    results: dict[int, Score] = {}
    with progress_bar(len(pairs), "pair", progress) as bar:
        for group in by_length(score_requests(pairs), client.models().target.max_length):
            for request in client.as_done(group):
                results |= dict(_scores_of(request))
                bar.update(len(request.indices))
    return [results[index] for index in range(len(pairs))]


def _scores_of(request: ScoreRequest) -> Iterator[tuple[int, Score]]:
    if request.error:
        raise request.error
    if request.finish_reason == "cancelled":
        raise RuntimeError("the LLM was closed before this was scored")
    for column, index in enumerate(request.indices):
        is_copy = column > 0 and request.budget > 0
        score = Score(
            token_ids=request.continuations[:, column].tolist(),
            logprobs=request.scores[:, column].tolist(),
            is_greedy=bool(request.are_greedy[:, column].all()),
            prompt_token_ids=request.prompt.tolist(),
            cached_tokens=len(request.prompt) - 1 if is_copy else request.cached_tokens or 0,
        )
        yield index, score
